"""A stand-in for `vllm serve`, on loopback, with stock transformers and peft inside.

Its endpoints, defaults and refusals are as read in the source of vLLM 0.36.0. So are its traps: weights and cached
prefixes stay until it is told otherwise, a request's gaps are filled from the model's generation config, and
what does not fit the context is cut short without a word.
"""

import copy
import json
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass
class StandIn:
    folder: Path
    dev_mode: bool = True
    logprobs_mode: str = "processed_logprobs"
    max_model_len: int = 64
    load_format: str = "auto"
    enable_lora: bool = True
    runtime_lora: bool = True
    max_lora_rank: int = 16
    lora_target_modules: list | None = None
    api_key: str | None = None
    generation_config: dict = field(default_factory=dict)
    max_new_tokens: int = 10**6
    """As --override-generation-config sets it."""
    is_sleeping: bool = False
    # What a test can make go wrong.
    holds_blocks: bool = False
    sees_files: bool = True
    logit_error: torch.Tensor | float = 0

    def __enter__(self):
        self.restart()
        self.calls, self._lock = [], threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def refuse_connections(self):
        """As a server that has died, but the port stays this one's."""
        self._http.shutdown()
        self._http.socket.shutdown(socket.SHUT_RDWR)

    def restart(self):
        self.model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        self.adapters, self.prefixes, self.version = {}, {}, "default"

    def answer(self, method, target, body, authorization):
        path = urlsplit(target).path
        if self.api_key and path.startswith("/v1") and authorization != f"Bearer {self.api_key}":
            return 401, {"error": "Unauthorized"}
        routes = {"GET /v1/models": self._models, "POST /v1/completions": self._complete}
        if self.runtime_lora:
            routes["POST /v1/load_lora_adapter"] = self._load_adapter
        if self.dev_mode:
            routes |= {
                "GET /server_info": lambda _: self._info(as_json="config_format=json" in target),
                "GET /is_sleeping": lambda _: {"is_sleeping": self.is_sleeping},
                "GET /weight_info": lambda _: {"weight_version": self.version},
                "POST /update_weight_version": self._set_version,
                "POST /collective_rpc": self._rpc,
                "POST /reset_prefix_cache": self._reset,
            }
        if (route := routes.get(f"{method} {path}")) is None:
            return 404, {"detail": "Not Found"}
        try:
            with self._lock, torch.no_grad():
                self.calls.append(path)
                return 200, route(body)
        except Refusal as refusal:
            return refusal.status, {"error": {"message": refusal.message, "code": refusal.status}}

    def _models(self, _):
        base = {"id": str(self.folder), "max_model_len": self.max_model_len}
        return {"data": [base, *({"id": name, "max_model_len": None} for name in self.adapters)]}

    def _info(self, as_json):
        lora = {"max_lora_rank": self.max_lora_rank, "target_modules": self.lora_target_modules}
        config = {
            "model_config": {"logprobs_mode": self.logprobs_mode},
            "load_config": {"load_format": self.load_format},
            "lora_config": lora if self.enable_lora else None,
        }
        variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": self.runtime_lora}
        return {"vllm_config": config if as_json else str(config), "vllm_env": variables}

    def _set_version(self, body):
        self.version = body["new_version"]
        return {"success": True}

    def _reset(self, _):
        if not self.holds_blocks:
            self.prefixes.clear()
        return {"success": not self.holds_blocks}

    def _rpc(self, body):
        if body["method"] != "reload_weights":
            raise Refusal(500, f"no method {body['method']}")
        path = Path(body.get("kwargs", {}).get("weights_path", self.folder))
        if not (self.sees_files and any(path.glob("*.safetensors"))):
            raise Refusal(500, f"found no weights in {path}")
        # Only tensors are read. The config stays the one that the server started with.
        kept = {"config": self.model.config, "generation_config": self.model.generation_config}
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **kept)
        return {"results": [None]}

    def _load_adapter(self, body):
        name, path = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters and not body.get("load_inplace"):
            raise Refusal(400, f"{name} is loaded already")
        if not (self.sees_files and path.is_dir()):
            raise Refusal(404, f"found no adapter in {path}")
        config = json.loads((path / "adapter_config.json").read_text())
        if not self.enable_lora or config["use_dora"] or config["modules_to_save"] or config["r"] > self.max_lora_rank:
            raise Refusal(500, "this adapter is not supported")
        self.adapters[name] = adapted = PeftModel.from_pretrained(copy.deepcopy(self.model), path)
        for key, weight in adapted.named_parameters():
            if ".lora_" in key and ("embed_tokens" in key or "lm_head" in key):
                weight.zero_()  # Without --enable-lora-embedding-modules, these are taken and ignored.
        return "Success"

    def _complete(self, body):
        name, prompt = body.get("model") or str(self.folder), body["prompt"]
        if name not in (str(self.folder), *self.adapters):
            raise Refusal(404, f"no model {name}")
        settings = {key: body.get(key, self.generation_config.get(key, neutral)) for key, neutral in _NEUTRAL.items()}
        stops = set(body.get("stop_token_ids", ()))
        if not (0 <= settings["temperature"] <= 2 and 0 < settings["top_p"] <= 1 and -(2**63) <= body["seed"] < 2**63):
            raise Refusal(400, "a sampling parameter is out of range")
        if max([*prompt, *stops]) >= self.model.config.vocab_size:
            raise Refusal(400, "a token id is out of the vocabulary")
        if len(prompt) >= self.max_model_len:
            raise Refusal(400, "the prompt is longer than the context")
        if not body.get("ignore_eos"):
            stops |= {self.model.config.eos_token_id, *self.generation_config.get("eos_token_id", ())}
        limit = min(body.get("max_tokens", 16), self.max_model_len - len(prompt), self.max_new_tokens)

        model, generator = self.adapters.get(name, self.model), torch.Generator().manual_seed(body["seed"])
        # The last token of a prompt is always computed anew.
        if (key := (name, *prompt[:-1])) not in self.prefixes:
            self.prefixes[key] = model(torch.tensor([prompt[:-1]])).past_key_values if prompt[:-1] else None
        cache, ids, log_probs = copy.deepcopy(self.prefixes[key]), [], []
        while len(ids) < limit and not stops.intersection(ids):
            output = model(torch.tensor([(prompt + ids)[-1:]]), cache=cache)
            cache, raw = output.past_key_values, output.logits[0, -1] + self.logit_error
            bent = _bent(raw, prompt, ids, **settings)
            drawn = torch.multinomial(bent.softmax(0), 1, generator=generator) if settings["temperature"] else None
            ids.append(int(bent.argmax() if drawn is None else drawn))
            reported = bent if self.logprobs_mode == "processed_logprobs" else raw
            log_probs.append(reported.log_softmax(0)[ids[-1]].item())
        choice = {
            "finish_reason": "stop" if ids[-1] in stops else "length",
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": log_probs},
        }
        return {"choices": [choice]}


def _bent(logits, prompt, ids, temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty):
    logits, seen = logits.clone(), list({*prompt, *ids})
    logits[seen] *= repetition_penalty ** -logits[seen].sign()
    logits[list(set(ids))] -= presence_penalty
    if not temperature:
        return logits
    warpers = [MinPLogitsWarper(min_p)] if min_p else []
    warpers += [TopKLogitsWarper(top_k)] if top_k > 0 else []
    warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    scores = logits[None] / max(temperature, 0.01)
    for warper in warpers:
        scores = warper(None, scores)
    return scores[0]


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, answer = self.server.stand_in.answer(self.command, self.path, body, self.headers["Authorization"])
        payload = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST

    def log_message(self, *_):
        pass
