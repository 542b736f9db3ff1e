"""Saying which settings to change when memory runs out. Nothing here imports torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from meshtune.components.config.schema import Config
from meshtune.components.errors import RunError, first_line

# CUDA and NCCL, cuBLAS and cuDNN, torch's CPU allocator, C++, and the system's own words.
_WORDS = re.compile(r"out of memory|ALLOC_FAILED|(can't|cannot) allocate memory|not enough memory|bad_alloc", re.I)


@contextmanager
def explaining_out_of_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not (isinstance(error, MemoryError) or _WORDS.search(str(error))):
            raise
        # torch's figures, such as what is reserved but unused, end where its own advice starts.
        facts = first_line(error).partition(" If reserved but unallocated")[0][:1000]
        if (settings := allocator_settings()) and "expandable_segments:True" not in settings and "CUDA" in facts:
            facts += f"\nYour allocator settings ({settings}) lack expandable_segments:True, which wastes less."
        raise RunError(f"Out of memory: {facts}\n{ways_to_save_memory(config)}") from None


def allocator_settings() -> str:
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


def after_sigkill(config: Config) -> str:
    return f"That is how the system ends a process when the machine's memory is full. {ways_to_save_memory(config)}"


def ways_to_save_memory(config: Config) -> str:
    """Only what this config does not do yet, the cheapest first."""
    scheduler, distributed = config.step_scheduler, config.distributed
    ways = []
    if scheduler.local_batch_size == "auto":
        budget = f"={max(1, scheduler.token_budget // 2)}" if scheduler.token_budget else "=512"
        ways.append(f"step_scheduler.token_budget{budget}, or less: smaller micro-batches")
    elif scheduler.local_batch_size > 1:
        ways.append(f"step_scheduler.local_batch_size={scheduler.local_batch_size // 2}: smaller micro-batches")
    if not distributed.activation_checkpointing:
        ways.append("distributed.activation_checkpointing=true: far fewer activations, for a third more compute")
    if distributed.strategy == "ddp" or distributed.zero_dp_strategy < 3 or distributed.dp_replicate_size > 1:
        ways.append("distributed.strategy=fsdp2, with no dp_replicate_size or zero_dp_strategy: shards everything")
    ways.append("more devices, with distributed.cp_size for long samples, and tp_size or pp_size for a large model")
    changing = "a lower dataset.max_length" + ("" if config.peft else ", or peft=lora")
    return "\n".join(
        [
            "These need less memory and give the same result:",
            *(f"  {way}" for way in ways),
            f"With another result: {changing}. `meshtune plan` estimates the memory of any setting.",
        ]
    )
