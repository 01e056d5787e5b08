"""A backup in a model repository of the Hub, where each checkpoint is one commit on main.

Status pages would be most of the commits, and the Hub slows down past a few thousand. So those that only say "still
here" go to a branch of their own, which is deleted with its commits from time to time.
"""

import contextlib
import json
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from ..hub import HubFolder
from ..run.health import ENDED
from .errors import is_refusal, status_code
from .hub_client import FREE_QUOTA
from .store import MANIFEST, STATUS_PAGE, Manifest, Store

STATUS_BRANCH = "litrig-status-"
#: With this many commits the branch is deleted at the next commit on main, and with the second it calls for one.
_BRANCH_IS_LONG = 20
_BRANCH_IS_FULL = 100


class HubRepository(Store):
    """The folder ``name`` of the repository ``repo_id``. With ``delete_superseded`` its old checkpoints are deleted."""

    title = "the Hub"
    option = "--hub.repo_id"
    advice = "Check --hub.repo_id, and that HF_TOKEN is a token that may write to it."
    read_advice = "Check the name and HF_TOKEN."
    is_atomic = True
    free_quota = FREE_QUOTA

    def __init__(self, repo_id: str, name: str, timeout: float, delete_superseded: bool = False) -> None:
        super().__init__(f"hf://{repo_id}", name, timeout)
        self.repo_id = repo_id
        self.folder = HubFolder(repo_id, name, timeout)
        self.delete_superseded = delete_superseded
        self.checkpoints_kept = 2 if delete_superseded else None
        self._branch = STATUS_BRANCH + re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")
        self._branch_commits = 0
        #: Main's commit and its manifest, when they were last read.
        self._revision = "main"
        self._on_main: Manifest | None = None
        self._objects_by_commit: dict[str, set[str]] = {}

    def open(self, allow_public: bool) -> None:
        self.folder.api.create_repo(self.repo_id, private=True, exist_ok=True)
        self.folder.api.auth_check(self.repo_id, write=True)
        self.require_private(self.folder.head().private, allow_public)

    def manifest(self) -> Manifest | None:
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            self._revision = self.folder.head().sha
        except RepositoryNotFoundError as error:
            if status_code(error) == 404:  # the client has the same class for a 401
                return None
            raise
        manifest = self._on_main = self.parse(self.folder.read(MANIFEST, self._revision))
        if manifest is None or manifest["heartbeat"]["state"] in ENDED:
            return manifest
        status = self.parse(self.folder.read(MANIFEST, self._branch))
        if status and status["writer"] == manifest["writer"]:
            beats = (manifest["heartbeat"], status["heartbeat"])
            return manifest | {"heartbeat": max(beats, key=lambda beat: beat["time"])}
        return manifest

    def is_empty(self) -> bool:
        return not self.folder.exists(self._revision)

    def read(self, name: str, sha256: str, offset: int) -> Generator[bytes, None, None]:
        return self.folder.stream(name, self._revision, offset)

    def stage(self, name: str, content: Path | bytes, sha256: str) -> Any:
        return self.folder.stage(name, content, sha256)

    def commit(self, staged: Sequence[Any], manifest: Manifest, page: str, summary: str) -> None:
        texts = {MANIFEST: json.dumps(manifest, indent=1), STATUS_PAGE: page}
        pages = [self.folder.stage(name, text.encode()) for name, text in texts.items()]
        summary = f"{self.name}: {summary}"
        has_ended = manifest["heartbeat"]["state"] in ENDED
        before = self._on_main or {}
        is_news = staged or has_ended or any(before.get(key) != manifest[key] for key in ("writer", "backup_error"))
        if not is_news and self._branch_commits < _BRANCH_IS_FULL and self._commit_to_branch(pages, summary):
            return
        self.folder.commit([*staged, *pages], summary, parent=self._revision)
        # Only now, when main has the latest heartbeat. The branch that a killed run left goes at this run's start.
        is_takeover = bool(before) and before["writer"] != manifest["writer"]
        if is_takeover or self._branch_commits >= (1 if has_ended else _BRANCH_IS_LONG):
            self._branch_commits = 0
            with contextlib.suppress(Exception):  # it may not exist, and there is a next time
                self.folder.api.delete_branch(self.repo_id, branch=self._branch)

    def _commit_to_branch(self, pages: Sequence[Any], summary: str) -> bool:
        """Returns False if the Hub will not have the branch, or someone has deleted it."""
        try:
            if not self._branch_commits:
                self.folder.api.create_branch(self.repo_id, branch=self._branch, exist_ok=True)
            self.folder.commit(pages, summary, branch=self._branch)
        except Exception as error:
            if not is_refusal(error):
                raise
            self._branch_commits = 0
            return False
        self._branch_commits += 1
        return True

    def free_space(self, manifest: Manifest | None) -> None:
        """Spares every checkpoint that is still a file of any branch, tag or pull request, wherever in it."""
        if not self.delete_superseded:
            return
        api = self.folder.api
        stored = api.list_lfs_files(self.repo_id)
        ours = [file for file in stored if file.filename.startswith(f"{self.name}/checkpoints/")]
        refs = api.list_repo_refs(self.repo_id, include_pull_requests=True)
        branches = [branch for branch in refs.branches if not branch.name.startswith(STATUS_BRANCH)]
        commits = {ref.target_commit for ref in (*branches, *refs.tags, *refs.pull_requests)}
        self._objects_by_commit = {commit: self._objects_of(commit) for commit in commits}
        in_use = set((manifest or {}).get("files", {}).values()).union(*self._objects_by_commit.values())
        superseded = [file for file in ours if file.file_oid not in in_use]
        # Rewriting history would change the commit ids of everything else in the repository.
        api.permanently_delete_lfs_files(self.repo_id, superseded, rewrite_history=False)

    def _objects_of(self, commit: str) -> set[str]:
        if commit in self._objects_by_commit:
            return self._objects_by_commit[commit]
        tree = self.folder.api.list_repo_tree(self.repo_id, recursive=True, revision=commit)
        return {entry.lfs.sha256 for entry in tree if getattr(entry, "lfs", None)}
