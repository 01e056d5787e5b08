"""A Hub on loopback for the real huggingface_hub client: the calls that litrig makes, and faults on demand."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.fake_xet import XetStorage

TOKEN = "hf_" + "loopback" * 4
READ_TOKEN = "hf_" + "readonly" * 4
_CUT_BYTES = 5000
_DATE = "2026-01-01T00:00:00.000Z"
QUOTA_MESSAGE = "Private repository storage limit reached, please upgrade your plan"


class RefusalError(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


@dataclass
class Repo:
    private: bool = True
    #: Commit id -> {path: content, or the sha256 of an LFS object}.
    trees: dict = field(default_factory=lambda: {"0" * 40: {}})
    head: str = "0" * 40
    #: sha256 -> content, and sha256 -> the path it was first committed under.
    objects: dict = field(default_factory=dict)
    object_names: dict = field(default_factory=dict)
    #: (time, message, paths) of each commit, on any branch.
    commits: list = field(default_factory=list)
    #: The commit of each tag and of each branch but main, and each commit's parent.
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    parents: dict = field(default_factory=dict)

    def commit_of(self, revision):
        commit = ({"main": self.head} | self.branches | self.tags).get(revision, revision)
        if commit not in self.trees:
            raise RefusalError(404, "Revision not found", "RevisionNotFound")
        return commit

    def history(self):
        """The commits that some branch still leads to."""
        found = set()
        for commit in (self.head, *self.branches.values()):
            while commit in self.parents:
                found.add(commit)
                commit = self.parents[commit]
        return found

    def read(self, path, revision="main"):
        entry = self.trees[self.commit_of(revision)].get(path)
        return self.objects.get(entry) if isinstance(entry, str) else entry

    def write(self, files, message="by hand", branch="main"):
        sha = hashlib.sha1(f"{self.head}{len(self.commits)}".encode()).hexdigest()
        self.parents[sha] = self.commit_of(branch)
        self.trees[sha] = self.trees[self.parents[sha]] | files
        if branch == "main":
            self.head = sha
        else:
            self.branches[branch] = sha
        self.commits.append((time.monotonic(), message, sorted(files)))


@dataclass
class Bucket:
    private: bool = True
    files: dict = field(default_factory=dict)


class FakeHub(ThreadingHTTPServer):
    """``fault(route)`` may return a status, "quota", "corrupt", "cut", "lose the answer", or seconds to stall."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.fault, self.in_progress = {}, lambda route: None, set()
        self.buckets, self.xet = {}, XetStorage()
        #: The route of each request, and the bytes of files that were sent.
        self.calls, self.bytes_sent = [], 0
        #: With this many objects in a repository, its quota is full.
        self.most_objects = float("inf")
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def env(self):
        client = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_TELEMETRY": "1"}
        xet = {"HF_HUB_DISABLE_XET": "1", "HF_XET_XORB_COMPRESSION_POLICY": "none", "HF_XET_TELEMETRY_ENABLED": "0"}
        return client | xet

    def manifest(self, repo_id, run):
        content = repo_id in self.repos and self.repos[repo_id].read(f"{run}/backup.json")
        return json.loads(content) if content else {}

    def backed_up_step(self, repo_id, run):
        return (self.manifest(repo_id, run).get("position") or [0, 0])[1]

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients are killed in the middle of requests on purpose


_REPO = r"(?P<repo>[^/]+/[^/]+?)"
_ROUTES = {
    "create": r"POST /api/repos/create",
    "card": r"POST /api/validate-yaml",
    "auth": rf"GET /api/models/{_REPO}/auth-check/write",
    "preupload": rf"POST /api/models/{_REPO}/preupload/[^/]+",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "put": rf"PUT /store/{_REPO}/(?P<rest>\w+)",
    "commit": rf"POST /api/models/{_REPO}/commit/(?P<rest>[^/]+)",
    "paths": rf"POST /api/models/{_REPO}/paths-info/(?P<rest>\w+)",
    "tree": rf"GET /api/models/{_REPO}/tree/(?P<rest>\w+)",
    "refs": rf"GET /api/models/{_REPO}/refs",
    "branch": rf"(POST|DELETE) /api/models/{_REPO}/branch/(?P<rest>.+)",
    "xet_token": rf"GET /api/(models|buckets)/{_REPO}/xet-write-token(/main)?",
    "xorb": r"POST /v1/xorbs/default/(?P<rest>\w+)",
    "shard": r"POST (/v1)?/shards",
    "bucket_create": rf"POST /api/buckets/{_REPO}",
    "bucket_info": rf"GET /api/buckets/{_REPO}",
    "bucket_tree": rf"GET /api/buckets/{_REPO}/tree/(?P<rest>.+)",
    "bucket_batch": rf"POST /api/buckets/{_REPO}/batch",
    "bucket_download": rf"GET /buckets/{_REPO}/resolve/(?P<rest>.+)",
    "objects": rf"GET /api/models/{_REPO}/lfs-files",
    "delete": rf"POST /api/models/{_REPO}/lfs-files/batch",
    "info": rf"GET /api/models/{_REPO}",
    "download": rf"GET /{_REPO}/resolve/(?P<rest>.+)",
}
_WRITING = ("create", "auth", "preupload", "batch", "commit", "delete", "xet_token", "bucket_create", "bucket_batch")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        matches = ((route, re.fullmatch(pattern, request)) for route, pattern in _ROUTES.items())
        route, match = next(((route, match) for route, match in matches if match), ("unknown", None))
        self.server.calls.append(route)
        fault, headers, status = self.server.fault(route), {}, 200
        self.server.in_progress.add(route)
        try:
            if isinstance(fault, float):
                time.sleep(fault)
            answer = self._answer(route, match.groupdict() if match else {}, fault)
        except RefusalError as refusal:
            status, answer = refusal.status, {"error": refusal.message}
            headers = {"X-Error-Message": refusal.message} | ({"X-Error-Code": refusal.code} if refusal.code else {})
        finally:
            self.server.in_progress.discard(route)
        if fault == "lose the answer":
            self.close_connection = True
            return
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        if route == "xet_token" and status == 200:
            headers = {"X-Xet-Cas-Url": answer["casUrl"], "X-Xet-Access-Token": answer["accessToken"]}
            headers["X-Xet-Token-Expiration"] = answer["exp"]
        if isinstance(answer, bytes) and (wanted := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))):
            content = content[int(wanted[1]) :]
            status = 206 if content else 416
        length = len(content)
        if fault == "cut" and length > _CUT_BYTES:
            content = content[:_CUT_BYTES]
            self.close_connection = True
        self.server.bytes_sent += len(content) * isinstance(answer, bytes)
        if fault == "corrupt" and content:
            middle = len(content) // 2
            content = content[:middle] + bytes([content[middle] ^ 0xFF]) + content[middle + 1 :]
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": length}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _answer(self, route, parts, fault):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if isinstance(fault, int):
            raise RefusalError(fault, "Trouble on purpose")
        if fault == "quota":
            raise RefusalError(403, QUOTA_MESSAGE)
        if route == "unknown":
            raise RefusalError(404, "No such route")
        if route == "card":
            return {"warnings": [], "errors": []}
        if route != "put" and token not in (TOKEN, READ_TOKEN):
            raise RefusalError(401, "Invalid credentials in Authorization header")
        if token == READ_TOKEN and route in _WRITING:
            raise RefusalError(403, "This token may only read")
        with self.server.lock:
            if route == "create":
                return self._create()
            if route == "xorb":
                return self.server.xet.add_xorb(parts["rest"], self.body)
            if route == "shard":
                return self.server.xet.add_shard(self.body)
            if route == "bucket_create":
                private = json.loads(self.body).get("visibility") == "private" or json.loads(self.body).get("private")
                self.server.buckets.setdefault(parts["repo"], Bucket(bool(private)))
                return {"url": f"{self.server.url}/buckets/{parts['repo']}"}
            known = self.server.buckets if "/buckets/" in self.path else self.server.repos
            if parts["repo"] not in known:
                raise RefusalError(404, "Repository not found", "RepoNotFound")
            self.repo_id = parts["repo"]
            return getattr(self, f"_{route}")(known[self.repo_id], parts.get("rest"))

    def _create(self):
        asked = json.loads(self.body)
        repo_id = f"{asked['organization']}/{asked['name']}"
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repos.setdefault(repo_id, Repo(private=private))
        return {"url": f"{self.server.url}/{repo_id}"}

    def _auth(self, repo, _):
        return {}

    def _info(self, repo, _):
        return {"id": self.repo_id, "private": repo.private, "sha": repo.head}

    def _preupload(self, repo, _):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".ckpt") else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def _batch(self, repo, _):
        self._require_room(repo)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in repo.objects:
                item["actions"] = {"upload": {"href": f"{self.server.url}/store/{self.repo_id}/{item['oid']}"}}
        return {"objects": objects}

    def _put(self, repo, sha256):
        if hashlib.sha256(self.body).hexdigest() != sha256:
            raise RefusalError(400, "The content does not have the announced hash")
        repo.objects[sha256] = self.body
        return {}

    def _commit(self, repo, branch):
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, repo.commit_of(branch)):
            raise RefusalError(412, "A commit has happened since")
        files = {}
        for line in lines:
            value = line["value"]
            if line["key"] == "lfsFile":
                if value["oid"] in self.server.xet.by_sha256:
                    repo.objects[value["oid"]] = self.server.xet.by_sha256[value["oid"]]
                if value["oid"] not in repo.objects:
                    raise RefusalError(400, "No such LFS object")
                repo.object_names.setdefault(value["oid"], value["path"])
            files[value["path"]] = value["oid"] if line["key"] == "lfsFile" else base64.b64decode(value["content"])
        repo.write(files, header["value"]["summary"], branch)
        url = f"{self.server.url}/{self.repo_id}/commit/{repo.head}"
        return {"commitUrl": url, "commitOid": repo.head, "pullRequestUrl": None}

    def _paths(self, repo, revision):
        (folder,) = parse_qs(self.body.decode())["paths"]
        exists = any(path.startswith(f"{folder}/") for path in repo.trees[revision])
        return [{"type": "directory", "path": folder, "oid": "0" * 40}] if exists else []

    def _tree(self, repo, revision):
        return [
            {"type": "file", "path": path, "size": 1, "oid": "0" * 40}
            | ({"lfs": {"oid": entry, "size": 1, "pointerSize": 1}} if isinstance(entry, str) else {})
            for path, entry in repo.trees[repo.commit_of(revision)].items()
        ]

    def _refs(self, repo, _):
        refs = {"branches": {"main": repo.head} | repo.branches, "tags": repo.tags, "converts": {}, "pullRequests": {}}
        return {
            kind: [{"name": name, "ref": name, "targetCommit": commit} for name, commit in named.items()]
            for kind, named in refs.items()
        }

    def _branch(self, repo, name):
        if self.command == "DELETE":
            repo.commit_of(name)
            del repo.branches[name]
        elif name in repo.branches:
            raise RefusalError(409, "The branch exists")
        else:
            repo.branches[name] = repo.head
        return {}

    def _require_room(self, repo):
        if isinstance(repo, Repo) and len(repo.objects) >= self.server.most_objects:
            raise RefusalError(403, QUOTA_MESSAGE)

    def _xet_token(self, repo, _):
        self._require_room(repo)
        return {"casUrl": self.server.url, "accessToken": TOKEN, "exp": int(time.time()) + 3600}

    def _bucket_info(self, bucket, _):
        return {"id": self.repo_id, "private": bucket.private, "createdAt": _DATE, "size": 0, "totalFiles": 0}

    def _bucket_tree(self, bucket, prefix):
        files = {path: content for path, content in bucket.files.items() if path.startswith(prefix)}
        return [{"type": "file", "path": path, "size": len(content), "xetHash": ""} for path, content in files.items()]

    def _bucket_batch(self, bucket, _):
        for operation in map(json.loads, self.body.splitlines()):
            if operation["type"] == "addFile":
                bucket.files[operation["path"]] = self.server.xet.files[operation["xetHash"]]
            else:
                bucket.files.pop(operation["path"], None)
        return {"failed": []}

    def _bucket_download(self, bucket, path):
        if path not in bucket.files:
            raise RefusalError(404, "Entry not found", "EntryNotFound")
        return bucket.files[path]

    def _objects(self, repo, _):
        common = {"oid": "0" * 40, "pushedAt": _DATE, "size": 1}
        return [{"fileOid": sha256, "filename": name, **common} for sha256, name in repo.object_names.items()]

    def _delete(self, repo, _):
        for sha256 in json.loads(self.body)["deletions"]["sha"]:
            del repo.objects[sha256], repo.object_names[sha256]
        return {}

    def _download(self, repo, rest):
        revision, path = rest.split("/", 1)
        if (content := repo.read(path, revision)) is None:
            raise RefusalError(404, "Entry not found", "EntryNotFound")
        return content
