"""Data behind a URL with credentials, from a server in this process."""

import argparse
import base64
import gzip
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import lightning
import pytest
import torch

from litrig import workflows
from litrig.core import UserError
from tests.inputs import synthetic_code, synthetic_text
from tests.processes import ROOT
from tests.projects import At, TheirData, TheirModule, assert_same_weights, gpt_args, last_checkpoint

FIRST = "first0secret0value"
SECOND = "second0secret0value"
URLS = [
    "http://{0}/a.txt?X-Amz-Date={1}&X-Amz-Signature={1}",
    pytest.param("http://{1}@{0}/a.txt", marks=pytest.mark.slow),
]


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        content = self.server.files.get(self.path.partition("?")[0])
        is_allowed = content and self.server.secret in login + self.path
        self.server.requests += 1
        self.send_response(200 if is_allowed else 403)
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(len(content) if is_allowed else 0))
        self.end_headers()
        return content if is_allowed else b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"/a.txt": synthetic_text(3000).encode()}
        server.secret = FIRST
        server.requests = 0
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def leaks(printed=""):
    """Names the files under the working folder that hold either secret, in any letter case."""
    contents = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    contents["printed"] = printed.encode()
    return [name for name, content in contents.items() if b"0secret0value" in content.lower()]


@pytest.mark.parametrize("form", URLS)
def test_a_run_stores_no_secret_and_resumes_with_a_renewed_one(litrig, server, form):
    def fit(secret, steps, status=0):
        return litrig(*gpt_args(form.format(server.host, secret), "run", steps=steps), status=status)

    printed = fit(FIRST, 2)
    server.secret = SECOND
    server.requests = 0
    printed += fit(SECOND, 3) + litrig("fit", "--run_dir=run", "--trainer.max_steps=4") + litrig("validate", "run")
    assert "Resuming at step 2" in printed and "Resuming at step 3" in printed and "WARNING" not in printed
    assert server.requests == 0

    shutil.rmtree("run/data")
    for command in (["validate", "run"], ["fit", "--run_dir=run"]):
        assert "Give --data.path again, with the whole URL" in litrig(*command, status=2)
    printed += fit(FIRST, 5, status=2)
    assert "credentials have expired" in printed
    printed += fit(SECOND, 5) + litrig("export", "run", "--out=export") + litrig("report", "run")
    assert last_checkpoint("run")["global_step"] == 5
    assert leaks(printed) == []


def test_a_token_that_picks_the_file_does_not_get_another_files_data(litrig, server):
    server.files["/download"] = synthetic_text(3000).encode()
    litrig(*gpt_args(f"http://{server.host}/download?token={FIRST}", "run", steps=1))
    server.secret = SECOND
    server.files["/download"] = synthetic_text(3000, seed=1).encode()
    other = gpt_args(f"http://{server.host}/download?token={SECOND}", "run", steps=2)
    assert "data.fingerprint" in litrig(*other, status=2)


def test_a_run_that_stored_the_plain_url_resumes(litrig, server, monkeypatch):
    url = f"http://{server.host}/a.txt?token="
    with monkeypatch.context() as as_released:
        as_released.setattr("litrig.core.secrets._redact_query", lambda query: query[0])
        litrig(*gpt_args(url + FIRST, "run", steps=2))
    assert FIRST in last_checkpoint("run")["litrig"]["config"]["data"]["init_args"]["path"]
    litrig("report", "run")
    assert "report.html" not in leaks()
    server.requests = 0
    assert "Resuming at step 2" in litrig(*gpt_args(url + SECOND, "run", steps=3))
    assert server.requests == 0
    assert not {"run/config.yaml", "run/checkpoints/last.ckpt"} & set(leaks())


def test_a_query_changes_neither_a_files_format_nor_its_name(litrig, server, tmp_path_factory):
    code = synthetic_code(tmp_path_factory.mktemp("code"))
    server.files |= {f"/{path.name}": path.read_bytes() for path in code} | {"/broken.py": b"def ("}
    server.files["/a.jsonl.gz"] = gzip.compress(b'{"text": "one two three four"}\n' * 20)
    server.files["/ACME.csv"] = (ROOT / "tests/released/f8d3f9f/inputs/bars.csv").read_bytes()

    def prepare(kind, *names):
        printed = litrig("prepare", kind, *(f"http://{server.host}{n}?token={FIRST}" for n in names), f"--out={kind}")
        assert leaks(printed) == []
        return json.loads(Path(kind, "meta.json").read_text())

    assert prepare("text", "/a.jsonl.gz")["documents"] == 20
    assert prepare("market", "/ACME.csv")["files"][0]["name"] == "ACME.csv"
    assert len(prepare("graphs", *(name for name in server.files if name.endswith(".py")))["skipped"]) == 1


class KeyedModule(TheirModule):
    def __init__(self, api_key: str | None = None, settings: object = None):
        super().__init__()
        self.save_hyperparameters("api_key", "settings")


class RemoteData(TheirData):
    def __init__(self, url: str):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.shards = [f"{self.hparams.url}&shard={number}" for number in range(2)]
        self.points.fingerprint = self.hparams.url


def fit_keyed(run, secret, *callbacks):
    lightning.seed_everything(0, verbose=False)
    module = KeyedModule(secret, argparse.Namespace(mirror=f"https://{secret}@host/"))
    data = RemoteData(f"https://host/a?token={secret}")
    workflows.trainer(run, max_epochs=2, callbacks=list(callbacks), checkpoint={"every_n_steps": 3}).fit(module, data)
    return module, data


def test_a_projects_own_secrets_are_hidden_and_it_keeps_them(capsys):
    def refuse(trainer):
        raise ConnectionError(f"403 for {trainer.datamodule.hparams.url}")

    fit_keyed("whole", FIRST)
    with pytest.raises(ConnectionError):
        fit_keyed("run", FIRST, At("on_train_batch_start", 7, action=refuse))
    assert "403 for https://host/a?<hidden>" in workflows.status("run")["error"]
    module, data = fit_keyed("run", SECOND)
    assert module.hparams.api_key == SECOND and SECOND in data.shards[0]
    assert_same_weights("whole", "run")
    assert "mirror" in Path("run/tensorboard/hparams.yaml").read_text()
    stored = torch.load("run/checkpoints/last.ckpt", weights_only=True)["hyper_parameters"]
    assert stored["settings"].mirror == "https://<hidden>@host/"

    assert workflows.load("run").hparams.api_key is None
    printed = capsys.readouterr().err
    assert "Resuming at step" in printed and "The credentials in api_key, settings are not stored" in printed
    assert leaks(printed) == []


class FailingData(RemoteData):
    def setup(self, stage):
        raise ConnectionError(f"403 for {self.hparams.url}")


def test_a_command_asks_for_a_hidden_option_and_shows_no_secret_in_a_traceback(litrig):
    url = f"https://host/a?token={FIRST}"
    command = ["fit", f"--model={__name__}.KeyedModule", f"--model.api_key={FIRST}", "--trainer.max_steps=1"]
    printed = litrig(*command, f"--data={__name__}.FailingData", f"--data.url={url}", "--run_dir=a", status=1)
    assert "Traceback" in printed and "403 for https://host/a?<hidden>" in printed
    litrig(*command, f"--data={__name__}.RemoteData", f"--data.url={url}", "--run_dir=run")
    with pytest.raises(UserError, match=r'Give data\["url"\] again'):
        workflows.validate("run")
    printed += litrig("validate", "run", f"--data.url={url}")
    assert "give --model.api_key again" in printed and "val_loss" in printed
    assert leaks(printed) == []
