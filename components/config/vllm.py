"""Sampling through a vLLM server."""

import re

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from meshtune.components.config.section import Section


class VllmConfig(Section):
    url: str = "http://localhost:8000"
    """Of a `vllm serve` that only this run uses. Its weights are replaced."""
    importance_cap: float = Field(default=2, ge=1)
    """The most that a token is weighted up by, where the trainer finds it likelier than vLLM did."""
    weights_dir: str | None = None
    """Where the weights are put for the server, which has to see them at the same path. Default: `output_dir`."""
    merge_adapter: bool = False
    """Send full weights with the adapter folded in, for a server without LoRA."""
    concurrency: PositiveInt = 256
    """How many replies are asked for at a time."""
    timeout_seconds: PositiveFloat = 500
    """How long one reply, or one load of the weights, may take."""

    @field_validator("url")
    @classmethod
    def _is_a_servers_root(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^/\s@?#]+(/[^\s?#]*)?", url):
            raise ValueError("should look like http://localhost:8000. A key goes in the variable VLLM_API_KEY")
        # Clients of the OpenAI API are given the address with /v1, but most of the endpoints needed lie above it.
        return url.rstrip("/").removesuffix("/v1")
