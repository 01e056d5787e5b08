import os
import signal
from functools import cache

import pytest
import torch
from hypothesis import settings
from lightning.fabric.utilities import registry
from lightning.pytorch.utilities import rank_zero_only

from litrig import cli
from litrig.core import stop
from tests.fake_hub import FakeHub
from tests.inputs import prepared_text
from tests.processes import point_hub_client_at

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# These two take a sixth of a tiny fit. No test cuts the power, and none installs a package into this process.
os.fsync = lambda descriptor: None
registry.entry_points = cache(registry.entry_points)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, request):
    """No test sees the developer's accounts, or leaves a seed, a handler or a file for the next."""
    environment, handlers = dict(os.environ), {signum: signal.getsignal(signum) for signum in stop.STOP_SIGNALS}
    for name in ("HF_REPO_ID", "HF_TOKEN", "WANDB_API_KEY", "PL_GLOBAL_SEED"):
        os.environ.pop(name, None)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
    # Or the cloud clients would ask their providers' metadata addresses.
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
    for signum, handler in handlers.items():
        signal.signal(signum, handler)
    stop.clear()
    stop.command_started = None


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    """A prepared folder of synthetic characters, with all three splits."""
    return prepared_text(tmp_path_factory.mktemp("data") / "tokens", 2400, test_fraction=0.1)


@pytest.fixture
def litrig(capsys):
    """Runs the command line in this process, checks its exit status, and returns what it printed."""

    def run(*args, status=0):
        capsys.readouterr()
        try:
            actual = cli.main([str(arg) for arg in args])
        except SystemExit as exit:
            actual = exit.code
        finally:
            stop.clear()
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed.out + printed.err

    return run


@pytest.fixture
def hub(monkeypatch, isolated, tmp_path):
    server = FakeHub()
    os.environ.update(server.env, HF_XET_CACHE=str(tmp_path / "xet"))
    point_hub_client_at(server.url, monkeypatch.setattr)
    yield server
    server.close()
