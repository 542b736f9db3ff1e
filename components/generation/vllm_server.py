"""What is said to a stock `vllm serve` over HTTP, and what its answers have to be. It follows vLLM 0.36."""

import hashlib
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

from meshtune.components.config.vllm import VllmConfig
from meshtune.components.errors import RunError, UserError, first_line
from meshtune.components.generation.requests import Decoding, Reply, Request

_ADAPTER = "meshtune"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # What --max-lora-rank takes.
_SECONDS_TO_CONNECT = 10
# Whatever a request leaves out, the server takes from the model's generation_config.json or its own command line.
_UNBENT = {
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "watermarking": False,
    "ignore_eos": True,  # The model's own EOS ids. `stop_token_ids` still stop a reply.
}


class Needs(NamedTuple):
    """What a run asks of the server."""

    model: str
    """The arguments of `vllm serve` that name the model."""
    context: int
    adapter_rank: int | None

    @property
    def command(self) -> str:
        variables = "VLLM_SERVER_DEV_MODE=1"
        options = f"--host 127.0.0.1 --logprobs-mode processed_logprobs --max-model-len {self.context}"
        if self.adapter_rank:
            variables += " VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            options += f" --enable-lora --max-lora-rank {lora_slot(self.adapter_rank)}"
        return f"{variables} vllm serve {self.model} {options}"


def lora_slot(rank: int) -> int | None:
    return next((slot for slot in _LORA_RANKS if slot >= rank), None)


class VllmServer:
    def __init__(self, config: VllmConfig, needs: Needs) -> None:
        self._config, self._needs = config, needs
        self._model: str | None = None
        self._context = 0

    def check(self) -> None:
        try:
            problem = self._problem()
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            problem = f"does not answer ({first_line(error)})"
        except (ValueError, LookupError, TypeError):
            problem = "does not answer as vLLM 0.36 does"
        if problem:
            raise UserError(f"generation.vllm.url: {self._config.url} {problem}. Start it with:\n{self._needs.command}")

    def load_model(self, folder: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._load("/collective_rpc", body, "")

    def load_adapter(self, folder: Path) -> None:
        # In place, because unloading an adapter leaves its weights in the workers' memory.
        body = {"lora_name": _ADAPTER, "lora_path": str(folder), "load_inplace": True}
        self._load("/v1/load_lora_adapter", body, " If it refuses the adapter, set generation.vllm.merge_adapter=true.")
        self._model = _ADAPTER

    def clear_prefix_cache(self) -> None:
        # A refusal has status 200 too.
        if not self._call("clear its prefix cache", "/reset_prefix_cache", {}).json().get("success"):
            raise self._failure("clear its prefix cache", "requests are still running. Give this run its own server")

    def label_weights(self, label: str) -> None:
        self._call("label its weights", "/update_weight_version", {"new_version": label})

    def check_label(self, label: str) -> None:
        if self._call("name its weights", "/weight_info").json().get("weight_version") != label:
            raise self._failure("keep this run's weights", "it was restarted, or another run is using it")

    def replies(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        longest = max(len(request.prompt) + request.limit for request in requests)
        if longest > self._context:  # The server would shorten the reply without a word.
            raise UserError(
                f"generation.vllm.url: a prompt and its reply may take {longest} tokens, and the server holds "
                f"{self._context}. Start it with:\n{self._needs._replace(context=longest).command}"
            )
        # One call for each reply, because a call has one seed and one limit. The server batches them again.
        with ThreadPoolExecutor(self._config.concurrency) as pool:
            return list(pool.map(lambda request: self._reply(request, decoding), requests))

    def _problem(self) -> str | None:
        client = self._client
        models = client.get("/v1/models")
        if models.status_code == 401:
            raise UserError(f"generation.vllm.url: {self._config.url} wants its key. Put that in VLLM_API_KEY.")
        served = models.json()["data"][0]
        self._model, self._context = served["id"], served["max_model_len"]
        info = client.get("/server_info", params={"config_format": "json"})
        if info.status_code == 404:
            return "has no endpoints for replacing its weights"
        settings, variables = info.json()["vllm_config"], info.json()["vllm_env"]
        if client.get("/is_sleeping").json()["is_sleeping"]:
            return "is asleep or paused"
        if settings["model_config"]["logprobs_mode"] != "processed_logprobs":
            return "does not give log-probabilities after the temperature"
        if settings["load_config"]["load_format"] == "dummy":
            return "has --load-format dummy, with which it cannot read the weights that it is sent"
        if self._context < self._needs.context:
            return f"holds {self._context} tokens, and a prompt with its reply may take {self._needs.context}"
        if rank := self._needs.adapter_rank:
            adapters, or_merge = settings["lora_config"], "(generation.vllm.merge_adapter=true needs none)"
            if not (adapters and variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")):
                return f"cannot be sent an adapter {or_merge}"
            if adapters["max_lora_rank"] < rank:
                return f"takes adapters up to rank {adapters['max_lora_rank']}, and peft.dim is {rank}"
            if adapters.get("target_modules"):
                return "has --lora-target-modules, so it may ignore a part of the adapter"
        return None

    def _reply(self, request: Request, decoding: Decoding) -> Reply:
        body = _UNBENT | {
            "model": self._model,
            "prompt": request.prompt.tolist(),
            "max_tokens": int(request.limit),
            "seed": _seed(request.key),
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "stop_token_ids": list(map(int, decoding.stop_ids)),
            "logprobs": 0,  # Of the sampled token and of no other.
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,  # So that a server without a tokenizer can answer.
        }
        (choice,) = self._call("sample", "/v1/completions", body).json()["choices"]
        ids, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        stops = [place for place, token in enumerate(ids, 1) if token in decoding.stop_ids]
        if len(ids) != min([*stops, request.limit]):
            found = f"a reply ended after {len(ids)} of {request.limit} tokens ({choice['finish_reason']})"
            raise self._failure("sample", f"{found}. Start it without a limit or stop tokens of its own")
        if len(log_probs) != len(ids) or not all(value is not None and math.isfinite(value) for value in log_probs):
            raise self._failure("sample", "its log-probabilities are not finite. Try a lower optimizer.lr")
        # The server does not give the entropy, but this has the same mean.
        return Reply(ids, not stops, log_probs, entropy=-sum(log_probs))

    def _load(self, path: str, body: dict[str, Any], advice: str) -> None:
        try:
            self._call("load the weights", path, body)
        except RunError as error:
            raise RunError(f"{error} It has to see generation.vllm.weights_dir at the same path.{advice}") from None

    def _call(self, purpose: str, path: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        try:
            response = self._client.request("GET" if body is None else "POST", path, json=body)
        except httpx2.ReadTimeout:
            limit = self._config.timeout_seconds
            raise self._failure(purpose, f"no answer within generation.vllm.timeout_seconds, {limit:g}") from None
        except httpx2.HTTPError as error:
            raise self._failure(purpose, first_line(error)) from None
        if not response.is_success:
            raise self._failure(purpose, f"{_complaint(response):.300} (status {response.status_code})")
        return response

    def _failure(self, purpose: str, reason: str) -> RunError:
        return RunError(f"vLLM at {self._config.url} did not {purpose}: {reason.rstrip('.')}.")

    @cached_property
    def _client(self) -> httpx2.Client:
        key = os.environ.get("VLLM_API_KEY")
        return httpx2.Client(
            base_url=self._config.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(self._config.timeout_seconds, connect=_SECONDS_TO_CONNECT),
            # A kept connection can be closed by the server just as it is used again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # A cluster's proxy is for the way out, and does not reach its own nodes.
        )


def _seed(key: tuple[int, ...]) -> int:
    digest = hashlib.blake2b(str(list(map(int, key))).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1  # It has to fit a signed 64-bit integer.


def _complaint(response: httpx2.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.reason_phrase
