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

TOKEN = "hf_" + "loopback" * 4
READ_TOKEN = "hf_" + "readonly" * 4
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
    #: (time, message, paths) of each commit.
    commits: list = field(default_factory=list)

    def read(self, path, revision="main"):
        entry = self.trees[self.head if revision == "main" else revision].get(path)
        return self.objects.get(entry) if isinstance(entry, str) else entry

    def write(self, files, message="by hand"):
        sha = hashlib.sha1(f"{self.head}{len(self.commits)}".encode()).hexdigest()
        self.trees[sha] = self.trees[self.head] | files
        self.head = sha
        self.commits.append((time.monotonic(), message, sorted(files)))


class FakeHub(ThreadingHTTPServer):
    """``fault(route)`` may return a status, "quota", "corrupt", "lose the answer", or seconds to stall."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.fault, self.in_progress = {}, lambda route: None, set()
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def env(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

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
    "preupload": rf"POST /api/models/{_REPO}/preupload/main",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "put": rf"PUT /store/{_REPO}/(?P<rest>\w+)",
    "commit": rf"POST /api/models/{_REPO}/commit/main",
    "paths": rf"POST /api/models/{_REPO}/paths-info/(?P<rest>\w+)",
    "tree": rf"GET /api/models/{_REPO}/tree/main",
    "objects": rf"GET /api/models/{_REPO}/lfs-files",
    "delete": rf"POST /api/models/{_REPO}/lfs-files/batch",
    "info": rf"GET /api/models/{_REPO}",
    "download": rf"GET /{_REPO}/resolve/(?P<rest>.+)",
}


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
        if fault == "corrupt" and content:
            middle = len(content) // 2
            content = content[:middle] + bytes([content[middle] ^ 0xFF]) + content[middle + 1 :]
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = _serve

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
        if token == READ_TOKEN and route in ("create", "auth", "preupload", "batch", "commit", "delete"):
            raise RefusalError(403, "This token may only read")
        with self.server.lock:
            if route == "create":
                return self._create()
            if parts["repo"] not in self.server.repos:
                raise RefusalError(404, "Repository not found", "RepoNotFound")
            self.repo_id = parts["repo"]
            return getattr(self, f"_{route}")(self.server.repos[self.repo_id], parts.get("rest"))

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

    def _commit(self, repo, _):
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repo.head) != repo.head:
            raise RefusalError(412, "A commit has happened since")
        files = {}
        for line in lines:
            value = line["value"]
            if line["key"] == "lfsFile":
                if value["oid"] not in repo.objects:
                    raise RefusalError(400, "No such LFS object")
                repo.object_names.setdefault(value["oid"], value["path"])
            files[value["path"]] = value["oid"] if line["key"] == "lfsFile" else base64.b64decode(value["content"])
        repo.write(files, header["value"]["summary"])
        url = f"{self.server.url}/{self.repo_id}/commit/{repo.head}"
        return {"commitUrl": url, "commitOid": repo.head, "pullRequestUrl": None}

    def _paths(self, repo, revision):
        (folder,) = parse_qs(self.body.decode())["paths"]
        exists = any(path.startswith(f"{folder}/") for path in repo.trees[revision])
        return [{"type": "directory", "path": folder, "oid": "0" * 40}] if exists else []

    def _tree(self, repo, _):
        return [
            {"type": "file", "path": path, "size": 1, "oid": "0" * 40}
            | ({"lfs": {"oid": entry, "size": 1, "pointerSize": 1}} if isinstance(entry, str) else {})
            for path, entry in repo.trees[repo.head].items()
        ]

    def _objects(self, repo, _):
        common = {"oid": "0" * 40, "pushedAt": "2026-01-01T00:00:00.000Z", "size": 1}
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
