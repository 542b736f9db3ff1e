"""How much memory a rank needs under a layout, from the model's shapes alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshtune.components.config.distributed import DistributedConfig, ParallelDims
from meshtune.components.loss.lazy_logits import CHUNK_ROWS
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.patching.activations import Kept
from meshtune.components.model.structure import blocks, fused_experts, output_head, unwrapped
from meshtune.components.parallel.tensor_styles import NEEDS_PARTNER, Style, TpPlan, all_cuts, parent_of

_FP32, _NF4 = 4, 0.5 + 4 / 64
# On the CPU, freed memory is kept but not all of it can be used again. These shares of a micro-batch's activations, and
# of the weights that each pass gathers or unpacks, are fitted to runs of benchmarks/plan_accuracy.py.
_SLACK_OF_ACTIVATIONS, _SLACK_OF_GATHERED = 0.25, 2.0


class Load(NamedTuple):
    """The largest micro-batch before context parallelism splits it, and how many a rank runs in a step."""

    tokens: int
    labels: int
    micro_batches: int
    longest: int
    """Tokens in the longest sample."""
    longest_tiled: int
    """The same among the micro-batches whose samples are all short enough for the CPU's tiled attention."""
    image_tokens: tuple[int, ...] = ()
    """Of each set of images in the micro-batch that has the most."""


class Memory(NamedTuple):
    """Bytes. Each part is given at its largest, so `peak` can be less than their sum."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float
    sampling: float
    runtime: float
    peak: float
    checkpoint: float
    """The copy in host memory that a save makes."""


class _Size(NamedTuple):
    """Elements on one tensor- or expert-parallel rank."""

    total: float
    trained: float
    packed: float
    """Those in NF4."""

    def frozen_bytes(self, compute: int) -> float:
        return compute * (self.total - self.trained - self.packed) + _NF4 * self.packed

    def working_bytes(self, compute: int) -> float:
        return compute * self.trained + self.frozen_bytes(compute)


@dataclass(frozen=True)
class Setting:
    device: str
    compute_bytes: int
    optimizer_bytes: float
    """For each trained element."""
    runtime_bytes: float


class Footprint:
    """Of one model under one tensor-parallel plan and one size of expert parallelism."""

    def __init__(
        self, model: LanguageModel, kept: dict[str, list[Kept]], plan: TpPlan, dims: ParallelDims, setting: Setting
    ) -> None:
        self._setting, self._path, self._tp_size = setting, model.path, dims.tp_size
        stock = model.model
        self._spread = tuple(f"{name}." for name in fused_experts(stock)) if dims.ep_size > 1 else ()
        cut = all_cuts(stock, plan)
        block_of = {weight: name for name, block in blocks(stock).items() for weight in block.parameters()}
        sizes, of_experts = {}, defaultdict(list)
        for name, weight in stock.named_parameters():
            is_spread = name.startswith(self._spread)
            count = weight.numel() / (dims.ep_size if is_spread else dims.tp_size if name in cut else 1)
            size = _Size(count, count * weight.requires_grad, count * (name in model.packings))
            if is_spread:
                of_experts[block_of[weight]].append(size)
            else:
                sizes[weight] = size
        self._experts = [_sum(of_experts[name]) for name in kept]
        ends: tuple[Any, Any] = stock.get_input_embeddings(), output_head(stock)
        embedding, head = (unwrapped(module).get_parameter("weight") for module in ends)
        self._embedding, self._head, self._is_tied = sizes[embedding], sizes[head], embedding is head
        self._vocabulary, self._hidden = head.shape
        self._own_vocabulary = self._head.total / self._hidden
        self._heads = getattr(stock.config.get_text_config(), "num_attention_heads", 0)
        by_block: dict[str | None, list[_Size]] = {name: [] for name in (*kept, None)}
        for weight, size in sizes.items():
            if weight is not embedding and weight is not head:
                by_block[block_of.get(weight)].append(size)
        self._others = _sum(by_block.pop(None))
        self._blocks = [_sum(of_block) for of_block in by_block.values()]
        self._kept = [self._split_kept(name, tensors, plan) for name, tensors in kept.items()]

    def _split_kept(self, block: str, tensors: list[Kept], plan: TpPlan) -> dict[str, float]:
        """A block's bytes on one tensor-parallel rank, by what they grow with."""
        own = {name.removeprefix(f"{block}."): style for name, style in plan.items() if name.startswith(f"{block}.")}
        regions = tuple(f"{parent_of(name)}." for name, style in own.items() if style in NEEDS_PARTNER)
        experts = tuple(f"{name}." for name, style in own.items() if style is Style.EXPERTS)
        # These get as many rows as they send away, if the load is even. The ranks of a TP group share the sending.
        spread = tuple(name.removeprefix(f"{block}.") for name in self._spread if name.startswith(f"{block}."))
        regions += spread
        gathering = tuple(f"{name.partition('.')[0]}." for name in (*own, *spread))
        found: dict[str, float] = defaultdict(float)
        for maker, user, width, size, grows_with in tensors:
            is_cut = f"{maker}.".startswith(regions) or (f"{maker}.".startswith(experts) and width != self._hidden)
            own_size = size / (self._tp_size if is_cut else 1)
            is_between_regions = grows_with == "tokens" and not f"{user}.".startswith(gathering)
            found["tokens between regions" if is_between_regions else grows_with] += own_size
            found["uncut pairs"] += size * (grows_with == "pairs")
            found["widest"] = max(found["widest"], own_size * (grows_with == "tokens"))
        return found

    def memory(self, config: DistributedConfig, dims: ParallelDims, load: Load, stages: Sequence[range]) -> Memory:
        """The fullest rank's. `stages` are runs of blocks, which the pipeline's ranks take in turn."""
        by_rank = [
            [index for stage in stages[rank :: config.pp_size] for index in stage] for rank in range(config.pp_size)
        ]
        memories = (self._of_rank(config, dims, load, rank, own) for rank, own in enumerate(by_rank))
        return max(memories, key=lambda memory: memory.peak)

    def _of_rank(
        self, config: DistributedConfig, dims: ParallelDims, load: Load, pp_rank: int, own: list[int]
    ) -> Memory:
        compute, shards = self._setting.compute_bytes, dims.shards(1)
        has_embedding, has_head = pp_rank == 0, pp_rank == config.pp_size - 1
        ends = [self._embedding] * has_embedding + [self._head] * has_head
        root = _sum([self._others, *(ends[:1] if self._is_tied else ends)])
        dense, experts = _sum([root, *(self._blocks[index] for index in own)]), _sum([self._experts[i] for i in own])
        total, trained, _ = everything = _sum([dense, experts])
        block = max((_sum([self._blocks[index], self._experts[index]]) for index in own), default=_sum([]))

        def shard(size: Callable[[_Size], float], dense_shards: int) -> float:
            return size(dense) / dense_shards + size(experts) / dims.expert_shard_size

        def masters(size: _Size) -> float:
            return _FP32 * size.trained + size.frozen_bytes(compute)

        weights, gradients = shard(masters, shards), shard(lambda size: _FP32 * size.trained, dims.shards(2))
        optimizer = shard(lambda size: self._setting.optimizer_bytes * size.trained, shards)
        is_replicated = shards == 1 and config.strategy != "megatron_fsdp"
        # Gradients grow while activations shrink, unless they stay allocated or an earlier micro-batch left them.
        gradients_stay = load.micro_batches > 1 or is_replicated
        head_gradient = _FP32 * self._head.trained * has_head
        if config.pp_size > 1 and config.pipeline.pp_schedule == "gpipe":
            head_gradient *= load.micro_batches  # The loss makes it in the forward pass.
        if config.strategy == "megatron_fsdp":
            stage, gradients_stay = dims.zero_stage, True
            weights = _FP32 * trained / shards + compute * total / dims.shards(3)
            gathered = compute * (root.total + 2 * block.total) * (stage == 3)
            at_head = gathered + head_gradient
            at_end = gathered + compute * root.trained + _FP32 * (root.trained + block.trained) * (stage >= 2)
        elif is_replicated:
            is_summed_in_place = self._path.shortcuts and self._path.fused_head
            at_head = at_end = compute * trained * (compute != _FP32) + head_gradient * (not is_summed_in_place)
        else:
            # FSDP2 gathers all that is outside the blocks for the whole pass, and a block ahead of the running one.
            gathered = root.working_bytes(compute) + 2 * block.working_bytes(compute)
            at_head = gathered + head_gradient + (compute + _FP32) * block.trained
            at_end = compute * root.total + (compute + _FP32) * (root.trained + block.trained)
        # The running block's weights as floats. The CPU makes them from indices, and in fp32.
        at_head += block.packed * (compute if self._setting.device != "cpu" else _FP32 + 2)

        activations = (
            self._activations(config, load, own, in_flight(config, load, pp_rank))
            + self._logits(config, load) * has_head
        )
        runtime = self._setting.runtime_bytes
        if self._setting.device == "cpu":
            runtime += _SLACK_OF_ACTIVATIONS * sum(self.kept_by_block(config, load, own))
            runtime += _SLACK_OF_GATHERED * (compute * block.packed if is_replicated else masters(everything))
        resting = runtime + weights + optimizer
        peak = resting + max(gradients * gradients_stay + activations + at_head, gradients + at_end)
        saved = shard(lambda size: (_FP32 + self._setting.optimizer_bytes) * size.trained, dims.shard_size)
        return Memory(weights, gradients, optimizer, activations, max(at_head, at_end), 0, runtime, peak, saved)

    def kept_by_block(self, config: DistributedConfig, load: Load, own: list[int]) -> list[float]:
        """What each block keeps of one micro-batch, unless it is recomputed."""
        tokens, sequence_shards = load.tokens / config.cp_size, self._tp_size if config.splits_sequence else 1
        return [
            tokens * (block["tokens"] + block["tokens between regions"] / sequence_shards)
            + tokens * self._keys_kept(block, load) * block["pairs"]
            + block["nothing"]
            for block in (self._kept[index] for index in own)
        ]

    def _keys_kept(self, block: dict[str, float], load: Load) -> float:
        """For how many keys a query's probabilities are kept, by an attention that kept any when it was measured."""
        if self._path.flat and self._setting.device != "cpu":
            return 0
        is_tiled = self._path.flat and block["uncut pairs"] <= (_FP32 + 1) * self._heads  # With a mask.
        if not is_tiled:
            return load.longest
        # Tiles cover the half that is not masked, and overhang it. Longer samples take a kernel that keeps none.
        return min(load.longest_tiled, load.longest_tiled / 2 + 40)

    def _activations(self, config: DistributedConfig, load: Load, own: list[int], passes: float) -> float:
        tokens, by_block = load.tokens / config.cp_size, self.kept_by_block(config, load, own)
        hidden = tokens * self._hidden * self._setting.compute_bytes
        held = passes * sum(by_block)
        if config.activation_checkpointing:
            inputs = len(own) * hidden / (self._tp_size if config.splits_sequence else 1)
            held = passes * inputs + max(by_block, default=0)
        # The embedding's and the last norm's outputs, and the gradients that the running layer has in hand.
        return held + 4 * hidden + 2 * tokens * max((self._kept[index]["widest"] for index in own), default=0)

    def _logits(self, config: DistributedConfig, load: Load) -> float:
        labels, compute = load.labels / config.cp_size, self._setting.compute_bytes
        if not self._path.fused_head:
            return (2 * compute * load.tokens / config.cp_size + 4 * _FP32 * labels) * self._vocabulary
        rows = labels / max(1, math.ceil(labels / CHUNK_ROWS[self._setting.device]))
        return rows * self._own_vocabulary * (_FP32 if compute == _FP32 else _FP32 + compute)


def stored_bytes(model: LanguageModel, compute: int) -> float:
    """Of a whole copy that is not trained."""
    packed = model.packed_count
    return _Size(model.model.num_parameters(), 0, packed).frozen_bytes(compute)


def in_flight(config: DistributedConfig, load: Load, pp_rank: int) -> float:
    """How many micro-batches a rank has run forward, and not yet backward."""
    if config.pp_size == 1:
        return 1
    later_ranks = config.pp_size - 1 - pp_rank
    most = {"gpipe": math.inf, "1f1b": later_ranks + 1, "interleaved1f1b": later_ranks + (config.pp_size + 1) / 2}
    return min(load.micro_batches, most[config.pipeline.pp_schedule])


def _sum(sizes: list[_Size]) -> _Size:
    return _Size(*map(sum, zip((0, 0, 0), *sizes, strict=True)))
