"""The `generation.vllm` section."""

from pydantic import Field

from meshtune.components.config.section import Section


class VllmConfig(Section):
    url: str = "http://localhost:8000"
    """Of a running `vllm serve`."""
    importance_cap: float = Field(default=2, ge=1)
    """GRPO weighs each token by its probability in training over that in vLLM, and by at most this."""
