import base64
import json
import sys

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

from meshtune.cli import main
from tests.harness import Job

TOKEN = "made-up"


class MockHub:
    """The calls of an upload, answered inside the process. No request reaches a socket."""

    def __init__(self):
        self.private, self.files, self.is_down = {}, {}, False

    def answer(self, request):
        path, body = request.url.path.removeprefix("/api/"), request.read()
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return 403, {"json": {"error": "This token may not write"}}
        if path == "whoami-v2":
            return 200, {"json": {"name": "me"}}
        if path == "validate-yaml":
            return 200, {"json": {}}
        if path == "repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in self.private else 200
            self.private.setdefault(name, asked.get("private") or asked.get("visibility") == "private")
            return status, {"json": {"url": f"{huggingface_hub.constants.ENDPOINT}/{name}"}}
        _, owner, model, *action = path.split("/")
        if (name := f"{owner}/{model}") not in self.private:
            return 404, {"headers": {"X-Error-Code": "RepoNotFound"}}
        return self._of_a_repository(name, action[0] if action else None, body)

    def _of_a_repository(self, name, action, body):
        files = self.files.setdefault(name, {})
        if action in (None, "revision"):
            return 200, {"json": {"id": name, "private": self.private[name], "sha": "0" * 40}}
        if action == "tree":
            return 200, {"json": [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]}
        if action == "preupload":
            modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return 200, {"json": {"files": modes}}
        if self.is_down:
            return 400, {"json": {"error": "Out of storage"}}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return 200, {"json": {"commitUrl": f"{huggingface_hub.constants.ENDPOINT}/{name}/commit/1", "commitOid": "1"}}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub, httpx = MockHub(), sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]

    def respond(request):
        status, contents = hub.answer(request)
        return httpx.Response(status, **contents)

    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", httpx.Client(transport=httpx.MockTransport(respond)))
    # Xet has an HTTP client of its own, which the mock would not catch.
    settings = {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(tmp_path / "no_token")}
    for name, value in (settings | {"ENDPOINT": "https://hub.invalid"}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return hub


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        job = Job.create(tmp_path_factory.mktemp("pushed"))
        job.run("peft.dim=2 step_scheduler.max_steps=1")
    return str(job.output)


def test_a_push_is_private_whole_and_replaces_the_earlier_one(hub, run, tmp_path, capsys):
    assert main(["export", run, "--push-to-hub", "tuned"]) == 0
    assert hub.private == {"me/tuned": True} and "adapter_model.safetensors" in hub.files["me/tuned"]
    assert "base model is not on the hub" in capsys.readouterr().err

    hub.files["me/tuned"]["notes.txt"] = b"mine"
    assert main(["export", run, "--merge", "-o", str(tmp_path / "out"), "--push-to-hub", "me/tuned"]) == 0
    exported = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert hub.files["me/tuned"] == exported | {"notes.txt": b"mine"}
    assert b"\nname = 'me/tuned'\n" in exported["README.md"]

    assert main(["export", run, "--push-to-hub", "lab/open", "--public"]) == 0
    assert hub.private["lab/open"] is False


def test_mistakes_are_refused_before_the_export_and_a_failed_push_keeps_it(hub, run, tmp_path, capsys, monkeypatch):
    def refusal(*words, code=2):
        with pytest.raises(SystemExit, match=str(code)):
            main(["export", run, "-o", str(tmp_path / "out"), *words])
        assert (tmp_path / "out").exists() == (code == 1) and not any(hub.files.values())
        return capsys.readouterr().err

    hub.private |= {"lab/open": False, "lab/closed": True}
    assert "lab/open is public" in refusal("--push-to-hub", "lab/open")
    assert "is private" in refusal("--push-to-hub", "lab/closed", "--public")
    assert "no repository's name" in refusal("--push-to-hub", "a/b/c")
    assert "needs --push-to-hub" in refusal("--public")
    monkeypatch.setenv("HF_TOKEN", "another")
    assert "Use a token that may write to lab/new" in refusal("--push-to-hub", "lab/new")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refusal("--push-to-hub", "lab/new")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.is_down = True
    assert "Out of storage" in refusal("--push-to-hub", "lab/new", code=1)
