"""Downloads and uploads exports, which on the Hub are at hf://OWNER/REPO."""

import json
from functools import partial
from pathlib import Path

from ...core.errors import require
from ...core.files import write_text
from ...core.hub import HubFolder, is_repo_id, split_address
from ...core.run.checkpoint import ModelInfo, class_name, model_info
from ...core.stores.cache import cache_folder, keep
from ...core.stores.errors import explained
from .export_folder import CONFIG, TOKENIZER, WEIGHTS


def _export_info(config: bytes | None) -> ModelInfo:
    """Returns litrig's part of a repository's config.json, which is empty if the repository holds no export."""
    return model_info(json.loads(config)) if config and b'"litrig"' in config else {}


def download_export(address: str) -> Path:
    """Downloads an export into the Hub client's cache, and returns its folder."""
    hub = HubFolder(*split_address(address))
    with explained(f"read {address}"):
        revision = hub.head().sha
        config = hub.read(CONFIG, revision) or b""
        info = _export_info(config)
        require(info, f"{address} holds no export of litrig's. For a run's backup, add its name: {address}/RUN.")
        folder = cache_folder(config)
        for name in (WEIGHTS, TOKENIZER):
            if name in info["files"]:
                keep(partial(hub.stream, name, revision), info["files"][name], folder, name, address)
    write_text(folder / CONFIG, config.decode())
    return folder


def open_for_export(repo_id: str, public: bool, model_class: str | None = None) -> HubFolder:
    """Creates the repository if it is new, and refuses one that holds another model.

    Call it before the export is written, so that a refusal leaves nothing to clear away.
    """
    require(is_repo_id(repo_id), f"--push must be OWNER/REPO, not {repo_id}.")
    hub = HubFolder(repo_id, "")
    with explained(f"write to {repo_id}"):
        hub.api.create_repo(repo_id, private=not public, exist_ok=True)
        hub.api.auth_check(repo_id, write=True)
        config = hub.read(CONFIG, "main")
        info = _export_info(config)
    require(info or not config, f"{repo_id} holds a model that is no export of litrig's. Push to another repository.")
    if model_class and (existing := info.get("model_class")):
        require(existing == model_class, f"{repo_id} holds a {class_name(existing)}. Push to another repository.")
    return hub


def upload_export(hub: HubFolder, folder: Path) -> None:
    """Uploads in one commit, so that the repository never has one export's weights with another's settings."""
    with explained(f"upload to {hub.repo_id}, though {folder} is whole"):
        staged = [hub.stage(path.name, path) for path in sorted(folder.iterdir())]
        hub.commit(staged, "Export from litrig", parent=hub.head().sha)
