"""llama.cpp's and Ollama's real servers on the loopback address, for the tests and the benchmark that have them."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from urllib.request import ProxyHandler, Request, build_opener


def has_llama_cpp():
    """Its converter and its programs."""
    script = "convert_hf_to_gguf.py"
    has_converter = Path(os.environ.get("LLAMA_CPP_DIR", ""), script).is_file() or shutil.which(script)
    return bool(has_converter) and all(map(shutil.which, ("llama-quantize", "llama-server", "llama-cli")))


@contextmanager
def llama_server(gguf):
    """Gives a function from a chat to its greedy reply."""
    port = _free_port()
    command = ["llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 1, "--offline"]

    def reply(messages, limit):
        found = _call(port, "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": limit})
        return found["choices"][0]["message"]["content"], found["usage"]["prompt_tokens"]

    with _running(command, port, "/health"):
        yield reply


@contextmanager
def ollama_environment():
    """The variables with which `ollama` commands reach a server of their own, which asks no other host."""
    port = _free_port()
    with TemporaryDirectory() as home:
        own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        with _running(["ollama", "serve"], port, "/api/version", os.environ | own):
            yield os.environ | own


@contextmanager
def ollama_server(folder):
    """As `llama_server`, for the folder's Modelfile. The function also takes further keys of a request."""

    def reply(messages, limit, **keys):
        keys |= {"model": "tuned", "stream": False, "options": {"num_predict": limit, "num_thread": 1}}
        found = _call(environment["OLLAMA_HOST"].partition(":")[2], "/api/chat", keys | {"messages": messages})
        if "_debug_info" in found:
            return found["_debug_info"]["rendered_template"]
        return found["message"]["content"], found["prompt_eval_count"]

    with ollama_environment() as environment:
        subprocess.run(["ollama", "create", "tuned"], cwd=folder, env=environment, check=True, capture_output=True)
        yield reply


@contextmanager
def _running(command, port, health, environment=None):
    with TemporaryFile() as log:
        server = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    _call(port, health)
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start: {log.read()[-2000:].decode(errors='replace')}")
            yield
        finally:
            server.terminate()
            server.wait()


def _call(port, path, body=None):
    request = Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
        return json.load(response)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
