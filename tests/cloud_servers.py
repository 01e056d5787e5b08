"""Servers on loopback for the S3 and Google Cloud Storage clients, with dummy credentials.

SeaweedFS is a real S3 server. Its program, `weed`, must be on the PATH:

    micromamba create -y -p .venv/seaweedfs -c conda-forge seaweedfs
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests.processes import wait_for

BUCKET = "backups"
SECRET = "a-dummy-secret-for-loopback"
_START_SECONDS = 180


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Seaweed:
    """Has the bucket ``BUCKET``. The key "writer" may do anything, and "reader" may only read."""

    def __init__(self, folder):
        assert shutil.which("weed"), __doc__
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        rights = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in rights.items()
        ]
        (self.folder / "keys.json").write_text(json.dumps({"identities": identities}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.url = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.start()

    @property
    def env(self):
        keys = {"AWS_ACCESS_KEY_ID": "writer", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
        no_others = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        endpoints = {"AWS_ENDPOINT_URL": self.url, "AWS_ENDPOINT_URL_S3": self.url}
        return keys | no_others | endpoints | {"AWS_EC2_METADATA_DISABLED": "true"}

    def client(self):
        """Returns botocore's own client, which does not go through litrig."""
        from botocore.config import Config
        from botocore.session import Session

        keys = {"aws_access_key_id": "writer", "aws_secret_access_key": SECRET}
        config = Config(retries={"max_attempts": 0}, connect_timeout=5, read_timeout=10)
        return Session().create_client("s3", "us-east-1", endpoint_url=self.url, config=config, **keys)

    def start(self):
        command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3", "-s3.config=keys.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
        command += ["-volume.max=32", *(f"-{name}={port}" for name, port in self._ports.items())]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        client = self.client()

        def takes_files():
            assert self._process.poll() is None, (self.folder / "log").read_text()[-2000:]
            with contextlib.suppress(Exception):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                return client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")

        try:
            wait_for(takes_files, _START_SECONDS, pause=0.3)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self._process.kill()
        self._process.wait()
