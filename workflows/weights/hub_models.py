"""Downloads and uploads exports, which on the Hub are at hf://OWNER/REPO."""

import json
import re
from functools import partial
from pathlib import Path

from ...core.errors import require
from ...core.files import write_text
from ...core.hub import HubFolder, is_repo_id, split_address
from ...core.run.checkpoint import ModelInfo, class_name, model_info
from ...core.stores.cache import cache_folder, keep
from ...core.stores.errors import explained
from .export_folder import ADAPTER_INFO, CONFIG

_FILE_NAME = re.compile(r"\w[\w.-]*")


def _export_info(config: bytes | None) -> ModelInfo:
    """Returns litrig's part of a repository's config.json, which is empty if the repository holds no export."""
    return model_info(json.loads(config)) if config and b'"litrig"' in config else {}


def _read_config(hub: HubFolder, revision: str) -> tuple[str, bytes]:
    """Returns the name and the content of the file that describes the repository's model, which may be empty."""
    if config := hub.read(CONFIG, revision):
        return CONFIG, config
    return ADAPTER_INFO, hub.read(ADAPTER_INFO, revision) or b""


def download_export(address: str) -> Path:
    """Downloads an export into the Hub client's cache, and returns its folder."""
    hub = HubFolder(*split_address(address))
    with explained(f"read {address}"):
        revision = hub.head().sha
        config_name, config = _read_config(hub, revision)
        info = _export_info(config)
        require(info, f"{address} holds no export of litrig's. For a run's backup, add its name: {address}/RUN.")
        folder = cache_folder(config)
        for name, sha256 in info["files"].items():
            require(_FILE_NAME.fullmatch(name), f"{address} lists {name!r}, which is no file of an export.")
            keep(partial(hub.stream, name, revision), sha256, folder, name, address)
    write_text(folder / config_name, config.decode())
    return folder


def open_for_export(repo_id: str, public: bool, model_class: str | None = None, adapter: bool = False) -> HubFolder:
    """Creates the repository if it is new, and refuses one that holds another model.

    Call it before the export is written, so that a refusal leaves nothing to clear away.
    """
    require(is_repo_id(repo_id), f"--push must be OWNER/REPO, not {repo_id}.")
    hub = HubFolder(repo_id, "")
    with explained(f"write to {repo_id}"):
        hub.api.create_repo(repo_id, private=not public, exist_ok=True)
        hub.api.auth_check(repo_id, write=True)
        config_name, config = _read_config(hub, "main")
        info = _export_info(config)
        holds_model = config or hub.read("adapter_config.json", "main")
    require(
        info or not holds_model, f"{repo_id} holds a model that is no export of litrig's. Push to another repository."
    )
    # transformers would put an adapter that it finds there on a model which has it merged in already.
    require(
        not info or adapter == (config_name == ADAPTER_INFO),
        f"{repo_id} holds {'a whole model' if adapter else 'an adapter'}. Push to another repository.",
    )
    if model_class and (existing := info.get("model_class")):
        require(existing == model_class, f"{repo_id} holds a {class_name(existing)}. Push to another repository.")
    return hub


def upload_export(hub: HubFolder, folder: Path) -> None:
    """Uploads in one commit, so that the repository never has one export's weights with another's settings."""
    with explained(f"upload to {hub.repo_id}, though {folder} is whole"):
        staged = [hub.stage(path.name, path) for path in sorted(folder.iterdir())]
        hub.commit(staged, "Export from litrig", parent=hub.head().sha)
