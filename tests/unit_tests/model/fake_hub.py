"""A hub with one model, answering inside the process."""

import hashlib
import re
import sys
import threading
import time
from contextlib import contextmanager

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

NAME = "lab/tiny"


class FakeHub:
    def __init__(self):
        self.commits, self.refs, self.requests = {}, {}, []
        self.download_seconds, self.downloading_threads = 0, set()

    def push(self, folder, ref="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def downloaded(self):
        return [path.split("/", 5)[-1] for method, path in self.requests if method == "GET" and "/resolve/" in path]

    @contextmanager
    def serving(self, cache):
        httpx = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]

        def respond(request):
            self.requests.append((request.method, request.url.path))
            status, contents = self._answer(request.method, request.url.path)
            return httpx.Response(status, **contents)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
            patch.setattr(_http, "_GLOBAL_CLIENT", httpx.Client(transport=httpx.MockTransport(respond)))
            yield self

    def _answer(self, method, path):
        match = re.fullmatch(rf"(?:/api/models)?/{NAME}/(resolve|tree|revision)/([^/]+)/?(.*)", path)
        if not match:
            return 404, {"headers": {"X-Error-Code": "RepoNotFound"}}
        kind, revision, name = match.groups()
        commit = self.refs.get(revision, revision)
        if (files := self.commits.get(commit)) is None:
            return 404, {"headers": {"X-Error-Code": "RevisionNotFound"}}
        ids = {name: hashlib.sha1(contents).hexdigest() for name, contents in files.items()}
        if kind == "revision":
            return 200, {"json": {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}}
        if kind == "tree":
            return 200, {"json": [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files]}
        if name not in files:
            return 404, {"headers": {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}}
        if method == "GET" and name.endswith(".safetensors"):
            self.downloading_threads.add(threading.get_ident())
            time.sleep(self.download_seconds)
        headers = {"X-Repo-Commit": commit, "ETag": ids[name], "Content-Length": str(len(files[name]))}
        return 200, {"headers": headers, "content": files[name] if method == "GET" else b""}
