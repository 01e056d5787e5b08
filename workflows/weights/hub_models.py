"""Trained models on the Hub: a run's backup, at hf://OWNER/REPO/RUN, and an export, at hf://OWNER/REPO."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ...core.errors import require
from ...core.files import write_text
from ...core.hub import BEST, LAST, HubFolder, explained, is_repo_id, split_address
from ...core.messages import say
from ...core.run.checkpoint import class_name
from .export_folder import CONFIG, TOKENIZER, WEIGHTS


def _export_config(hub: HubFolder, revision: str) -> tuple[bytes | None, dict[str, Any]]:
    """The repository's config.json, if it has one, and the part of it that is ours."""
    content = hub.read(CONFIG, revision)
    return content, json.loads(content).get("litrig", {}) if content and b'"litrig"' in content else {}


def download(address: str) -> Path:
    """A checkpoint file or an export's folder, in the Hub client's cache under the hash of its content."""
    from huggingface_hub import cached_assets_path

    hub = HubFolder(*split_address(address))
    with explained(f"read {address}"):
        revision = hub.head().sha
        if hub.name:
            files = (hub.manifest(revision) or {}).get("files", {})
            name = next((name for name in (BEST, LAST) if name in files), None)
            require(name, f"{hub.repo_id} has no checkpoint of a run named {hub.name}.")
            files, content = {name: files[name]}, None
        else:
            content, ours = _export_config(hub, revision)
            require(ours, f"{address} holds no export of litrig's. For a run's backup, add its name: {address}/RUN.")
            files = {name: ours["files"][name] for name in (WEIGHTS, TOKENIZER) if name in ours["files"]}
        folder = cached_assets_path("litrig", subfolder=hashlib.sha256(content or repr(files).encode()).hexdigest())
        for name, sha256 in files.items():
            if not (folder / name).exists():
                say(f"Downloading {name} from {address}.")
                hub.download(name, revision, sha256, folder / name)
    if content is None:
        return folder / next(iter(files))
    write_text(folder / CONFIG, content.decode())
    return folder


def open_for_export(repo_id: str, public: bool, model_class: str | None = None) -> HubFolder:
    """Made if it is new. Checked before anything is written, so that a refusal leaves nothing to clear away."""
    require(is_repo_id(repo_id), f"--push must be OWNER/REPO, not {repo_id}.")
    hub = HubFolder(repo_id, "")
    with explained(f"write to {repo_id}"):
        hub.api.create_repo(repo_id, private=not public, exist_ok=True)
        hub.api.auth_check(repo_id, write=True)
        content, ours = _export_config(hub, "main")
    require(ours or not content, f"{repo_id} holds a model that is no export of litrig's. Push to another repository.")
    there = ours.get("model_class", model_class)
    require(model_class in (None, there), f"{repo_id} holds a {class_name(there or '')}. Push to another repository.")
    return hub


def upload_export(hub: HubFolder, folder: Path) -> None:
    """In one commit, so that the repository never has the weights of one export and the settings of another."""
    with explained(f"upload to {hub.repo_id}, though {folder} is whole"):
        staged = [hub.stage(path.name, path) for path in sorted(folder.iterdir())]
        hub.commit(staged, "Export from litrig", hub.head().sha)
