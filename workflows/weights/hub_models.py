"""Downloads and uploads trained models. A run's backup is at hf://OWNER/REPO/RUN, and an export at hf://OWNER/REPO."""

import hashlib
import json
from pathlib import Path

from ...core.errors import require
from ...core.files import write_text
from ...core.hub import BEST, LAST, HubFolder, explained, is_repo_id, split_address
from ...core.messages import say
from ...core.run.checkpoint import ModelInfo, class_name, model_info
from .export_folder import CONFIG, TOKENIZER, WEIGHTS


def _export_info(config: bytes | None) -> ModelInfo:
    """Returns litrig's part of a repository's config.json, which is empty if the repository holds no export."""
    return model_info(json.loads(config)) if config and b'"litrig"' in config else {}


def download(address: str) -> Path:
    """Downloads a backup's checkpoint file or an export's folder into the Hub client's cache, and returns its path."""
    hub = HubFolder(*split_address(address))
    with explained(f"read {address}"):
        revision = hub.head().sha
        if hub.name:
            return _download_checkpoint(hub, revision, address)
        config = hub.read(CONFIG, revision) or b""
        info = _export_info(config)
        require(info, f"{address} holds no export of litrig's. For a run's backup, add its name: {address}/RUN.")
        hashes = {name: info["files"][name] for name in (WEIGHTS, TOKENIZER) if name in info["files"]}
        folder = _download_files(hub, revision, address, hashes, cache_key=config)
    write_text(folder / CONFIG, config.decode())
    return folder


def _download_checkpoint(hub: HubFolder, revision: str, address: str) -> Path:
    """Downloads a backup's best checkpoint, else its last."""
    backed_up = (hub.manifest(revision) or {}).get("files", {})
    name = BEST if BEST in backed_up else LAST
    require(name in backed_up, f"{hub.repo_id} has no checkpoint of a run named {hub.name}.")
    hashes = {name: backed_up[name]}
    return _download_files(hub, revision, address, hashes, cache_key=repr(hashes).encode()) / name


def _download_files(hub: HubFolder, revision: str, address: str, hashes: dict[str, str], cache_key: bytes) -> Path:
    """Downloads the files that the cache lacks, checks their SHA-256 ``hashes``, and returns their folder."""
    from huggingface_hub import cached_assets_path

    folder = cached_assets_path("litrig", subfolder=hashlib.sha256(cache_key).hexdigest())
    for name, sha256 in hashes.items():
        if not (folder / name).exists():
            say(f"Downloading {name} from {address}.")
            hub.download(name, revision, sha256, folder / name)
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
        hub.commit(staged, "Export from litrig", hub.head().sha)
