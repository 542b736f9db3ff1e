"""`meshtune plan`: will this run fit, and how should it be split?"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from rich.table import Table

from meshtune.components.config.schema import Config
from meshtune.components.config.tree import as_typed
from meshtune.components.config.validation import validate
from meshtune.components.data.batching.split import TOKEN_BUDGET
from meshtune.components.errors import UserError
from meshtune.components.launch.memory import total_memory
from meshtune.components.planning.layouts import layouts
from meshtune.recipes.estimator import Estimate, Estimator
from meshtune.recipes.printing import plain_console

_GIB = 2**30
# The rest is for the estimate's error, and on a GPU for the driver and NCCL.
_USABLE_SHARE = 0.85
_SMALLEST_BUDGET = 128
_LAYOUTS_SHOWN = 8


def show_plan(config: Config, world_size: int | None, memory_gib: float | None, device: str | None) -> None:
    slurm, layout = config.slurm, config.distributed
    device = device or ("cuda" if torch.cuda.is_available() or (slurm and slurm.gpus_per_node) else "cpu")

    world_size = world_size or (slurm.nodes * slurm.ranks_per_node if slurm else layout.fewest_ranks)
    nodes = _nodes(config, world_size, device)
    estimator = Estimator(config, device)
    config = estimator.config
    console = plain_console(width=200)
    console.print(_facts(estimator), "")

    where = f"{world_size} {device} rank(s), in {str(estimator.dtype).removeprefix('torch.')}"
    given: Estimate | None = None
    try:
        given = estimator.estimate(config, world_size, nodes)
    except UserError as error:
        console.print(f"This config does not run on {where}: {error}", soft_wrap=True)
    else:
        console.print(f"Memory per rank on {where}, as configured", style="bold")
        console.print(_memory(given))

    if not memory_gib and (device == "cpu" or torch.cuda.is_available()):
        memory_gib = total_memory(torch.device(device), world_size // nodes) / _GIB
    if not memory_gib:
        console.print("\nTo rank the layouts, give each GPU's memory in GiB, as in --memory 80.")
        return
    usable = memory_gib * _GIB * _USABLE_SHARE
    if given:
        verdict = "fits" if _needed(given, device) <= usable else "does not fit"
        console.print(f"\nThis {verdict} in {memory_gib:.3g} GiB per rank, with {1 - _USABLE_SHARE:.0%} kept free.")
    ranked = _ranked(estimator, config, world_size, nodes, device, usable)
    console.print("\nLayouts, the best first. Time is a rule of thumb, not a measurement.", style="bold")
    console.print(_layout_table(ranked[:_LAYOUTS_SHOWN], device, usable), "")
    if _needed(ranked[0], device) > usable:
        lora = ", peft=lora" if not config.peft else "" if config.quantization else ", quantization.load_in_4bit=true"
        console.print(f"No layout fits. Use a larger --world-size{lora} or a lower dataset.max_length.")
        return
    console.print(f"Best: {' '.join(_overrides(config, ranked[0].config)) or 'the config as it is'}", soft_wrap=True)
    console.print("No rank was started, so the start-up check of `train` or `verify` has the last word on a layout.")


def _nodes(config: Config, world_size: int, device: str) -> int:
    per_node = config.slurm.ranks_per_node if config.slurm else 8 if device == "cuda" else world_size
    return world_size // per_node if world_size % per_node == 0 else 1


def _needed(estimate: Estimate, device: str) -> float:
    """On the CPU, a save's copy takes the same memory as training does."""
    saves = device == "cpu" and estimate.config.checkpoint.enabled
    return estimate.memory.peak + estimate.memory.checkpoint * saves


def _ranked(
    estimator: Estimator, config: Config, world_size: int, nodes: int, device: str, usable: float
) -> list[Estimate]:
    """Each layout at its fastest setting that fits, or else at its smallest."""

    def order(estimate: Estimate) -> tuple[float, float]:
        needed = _needed(estimate, device)
        return (0, estimate.time) if needed <= usable else (needed, estimate.time)

    best = []
    for layout in layouts(config.distributed, world_size, nodes, len(estimator.kept), estimator.experts):
        found = []
        for recomputes in (False, True):
            with suppress(UserError):
                for candidate in _shrinking(config, layout | {"activation_checkpointing": recomputes}, device):
                    found.append(estimator.estimate(candidate, world_size, nodes))
                    if _needed(found[-1], device) <= usable:
                        break
        best += sorted(found, key=order)[:1]
    if not best:
        raise UserError(f"--world-size {world_size}: no layout of this model has that many ranks.")
    return sorted(best, key=order)


def _shrinking(config: Config, layout: dict[str, Any], device: str) -> Iterator[Config]:
    """The config on this layout, with its own micro-batches first and then ever smaller ones."""
    keys = config.model_dump(mode="json")
    keys["distributed"] |= layout
    yield validate(keys)
    budget = config.step_scheduler.token_budget or TOKEN_BUDGET[device][0]
    while (budget := budget // 2) >= _SMALLEST_BUDGET:
        keys["step_scheduler"] |= {"local_batch_size": "auto", "token_budget": budget}
        yield validate(keys)


def _overrides(given: Config, wanted: Config) -> list[str]:
    before, after = given.model_dump(mode="json"), wanted.model_dump(mode="json")
    return [
        f"{section}.{key}={as_typed(value)}"
        for section in ("distributed", "step_scheduler")
        for key, value in after[section].items()
        if value != before[section][key]
    ]


def _facts(estimator: Estimator) -> Table:
    weights, seen, steps = list(estimator.model.parameters()), estimator.first_batches, estimator.total_steps
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    if estimator.corpus.kind.prompts or len(seen) == steps:
        about = "up to about " if estimator.corpus.kind.prompts else ""
        tokens = sum(len(sample) for batch in seen for sample in batch) * steps // len(seen)
        labels = sum(sample.num_label_tokens for batch in seen for sample in batch) * steps // len(seen)
    else:
        epochs = steps / estimator.batches.steps_per_epoch
        about, tokens, labels = "about ", 0, 0
        for part in estimator.corpus.train:
            passes = epochs * part.quota / part.num_units
            tokens += round(passes * int(part.store.lengths[part.samples].sum()))
            labels += round(passes * int(part.store.label_counts[part.samples].sum()))
    table = Table.grid(padding=(0, 2))
    table.add_row("Parameters", f"{sum(weight.numel() for weight in weights):,}, of which {trained:,} are trained")
    if packed := estimator.model.packed_count:
        table.add_row("In NF4", f"{packed:,} parameters")
    epoch = f"at {estimator.batches.steps_per_epoch:,} per epoch" if estimator.corpus.has_epochs else "streamed"
    table.add_row("Steps", f"{steps:,}, {epoch}")
    table.add_row("Tokens", f"{about}{tokens:,}, of which {labels:,} are labelled")
    table.add_row("Longest sample", f"{estimator.corpus.longest:,} tokens")
    if estimator.resident_size:
        table.add_row("Frozen models", f"{estimator.resident_size:,} parameters, counted among the weights")
    if estimator.teacher:
        table.add_row("Teacher", f"{estimator.reference_size:,} parameters, counted among the weights")
    elif estimator.reference_size and not estimator.corpus.kind.prompts:
        table.add_row("Reference", f"{estimator.reference_size:,} parameters, in memory only before the first step")
    return table


def _memory(estimate: Estimate) -> Table:
    load = estimate.load
    notes = {
        "activations": f"for {load.micro_batches} micro-batch(es) of up to {load.tokens:,} tokens",
        "buffers": "gathered, unpacked or bf16 weights, and gradients on their way to be summed",
        "sampling": "a batch of replies, and a whole copy of the weights that a rank does not hold whole",
        "runtime": "Python, its libraries, and the allocator's slack",
        "peak": "in a step; the parts are not all at their largest at once",
        "checkpoint": "more, in host memory, while one is saved",
    }
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        table.add_column(justify=justify)
    for name, size in estimate.memory._asdict().items():
        if {"checkpoint": estimate.config.checkpoint.enabled, "sampling": size}.get(name, True):
            table.add_row(name, f"{size / _GIB:,.2f} GiB", notes.get(name), style="bold" if name == "peak" else None)
    return table


def _layout_table(ranked: list[Estimate], device: str, usable: float) -> Table:
    headings = "strategy", "dp", "tp", "cp", "pp", "ep", "recompute", "micro-batch", "GiB", "time"
    table = Table(*headings, box=None, pad_edge=False)
    for estimate in ranked:
        layout, needed = estimate.config.distributed, _needed(estimate, device)
        table.add_row(
            layout.strategy + (f", {layout.dp_replicate_size} replicas" if layout.dp_replicate_size > 1 else ""),
            *map(str, (estimate.dp_size, layout.tp_size, layout.cp_size, layout.pp_size, layout.ep_size)),
            "yes" if layout.activation_checkpointing else "no",
            f"{estimate.load.tokens:,} tokens",
            f"{needed / _GIB:,.2f}",
            f"{estimate.time / ranked[0].time:.2f}" if needed <= usable else "does not fit",
        )
    return table
