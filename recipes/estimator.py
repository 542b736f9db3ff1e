"""What a run would need on any layout, from its data and its model's shapes. No weight is read and no rank started."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from meshtune.components.config.distributed import DistributedConfig, ParallelDims
from meshtune.components.config.method import GrpoConfig
from meshtune.components.config.schema import Config, OptimizerConfig
from meshtune.components.data.batching.split import GROUP_ALLOWANCE, BatchSplitter
from meshtune.components.data.sample import common_prefix
from meshtune.components.device.backends import own_backends
from meshtune.components.engine.miniature import quietly
from meshtune.components.engine.probe import Probe
from meshtune.components.engine.updates import Updates, UpdateSettings
from meshtune.components.errors import UserError, first_line
from meshtune.components.generation.sampler import MOST_REPLIES, Costs, default_budget
from meshtune.components.launch.allocator import peak_memory_gib
from meshtune.components.launch.process import silenced
from meshtune.components.methods import method_class
from meshtune.components.methods.trial import try_loss
from meshtune.components.model.attention import tiles
from meshtune.components.model.build import build_empty
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.patching.activations import measure_activations
from meshtune.components.model.patching.rounding import Rounding
from meshtune.components.model.patching.stages import BlockOutputs
from meshtune.components.model.settings import setting
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import expert_count, fused_experts
from meshtune.components.optim.optimizer import check_optimizer, is_muon, toy_optimizer
from meshtune.components.parallel import tensor_plan
from meshtune.components.parallel.expert import check_experts_divide
from meshtune.components.parallel.pipeline_split import Pipeline
from meshtune.components.parallel.tensor_styles import Style
from meshtune.components.planning.footprint import Footprint, Load, Memory, Setting, stored_bytes
from meshtune.components.planning.images import TowerActivations, image_tokens
from meshtune.components.planning.layouts import slowdown
from meshtune.recipes.choices import (
    as_trained,
    at_their_longest,
    batches_of,
    blaming_the_reference,
    compute_dtype,
    corpus_of,
    group_size,
    named_reference,
    replies_per_prompt,
    settled_by_the_data,
    settled_by_the_model,
    splitter_of,
)
from meshtune.recipes.sampling import Sampling

_CPU = torch.device("cpu")
_SAMPLES_TO_SPLIT = 1024
_BUDGET_OF_A_LARGE_GPU = 10 * 2**30
# A micro-batch takes about this many tokens' time, however small it is.
_TOKENS_OF_OVERHEAD = {"cpu": 64, "cuda": 512}


class Estimate(NamedTuple):
    config: Config
    dp_size: int
    load: Load
    memory: Memory
    time: float
    """In no unit: only its ratio to another layout's means anything."""


class Estimator:
    @own_backends()
    def __init__(self, config: Config, device: str) -> None:
        self._group_size = group_size(config)
        self._device, self.dtype = device, compute_dtype(config, device)
        config, source = settled_by_the_model(config, ModelSource.open(config.model), self.dtype)
        check_optimizer(config.optimizer, _CPU, is_sharded=False, groups=config.param_groups)

        self.corpus = corpus_of(config, source)
        self.config, self._source = config, source = settled_by_the_data(config, source, self.corpus, has_weights=False)
        self.batches = batches_of(config, self.corpus)
        self.total_steps = config.step_scheduler.total_steps(self.batches.steps_per_epoch)
        samples_per_step = max(1, len(self.batches[1]) * replies_per_prompt(config))
        steps = min(self.total_steps, max(1, _SAMPLES_TO_SPLIT // samples_per_step))
        self.first_batches = [at_their_longest(config, self.corpus, self.batches[step + 1]) for step in range(steps)]

        if (uses_scores := method_class(config.method).uses_scores) and not self.corpus.kind.prompts:
            try_loss(config.method, self.first_batches[:1], self.corpus.longest_joined)
        self._sampling = Sampling(config, source, self.corpus, self.dtype) if config.generates else None
        reference = named_reference(config, source, self.corpus)
        self._reference = _frozen_model(reference, self.corpus.longest) if reference else None
        self.reference_size = self._reference.model.num_parameters() if self._reference else 0
        self.teacher = reference.config.get_text_config() if reference and not uses_scores else None
        trained, peft = as_trained(config, source)
        probe = Probe(trained, _CPU, peft=peft)
        self.model = probe.checked_model(probe.choose_path(self.corpus.longest))
        updates = Updates.choose(UpdateSettings.of(config), self.model.model, trained, peft)
        self._tower = TowerActivations.of(self.model.model, probe.tower_rows, self.dtype.itemsize)
        layers = fused_experts(self.model.model).values()
        self.experts = math.gcd(*map(expert_count, layers)) or 1
        of_experts = sum(weight.numel() for layer in layers for weight in layer.parameters())
        idle = of_experts * (1 - (setting(trained.config.get_text_config(), "num_experts_per_tok") or 1) / self.experts)
        self._idle_experts = idle / (self.model.model.num_parameters() - idle)
        if source.rounding:
            Rounding(self.model.model, source.rounding, _CPU)  # For its refusals.
        self.resident_size, self._resident_bytes = self._resident_models(config)
        # By now this process holds what a rank does before it loads: the libraries, the tokenizer and the data.
        runtime = peak_memory_gib(_CPU) * 2**30 if device == "cpu" else 0
        self._setting = Setting(device, self.dtype.itemsize, _optimizer_bytes(updates, self.model.model), runtime)
        try:
            with quietly():
                self.kept = measure_activations(self.model, self.dtype)
        except Exception as error:  # The model's code may raise anything.
            raise UserError(f"model: its activations cannot be measured without weights: {first_line(error)}") from None
        self._footprints: dict[tuple[int, int], tuple[Footprint, bool]] = {}
        self._optimizer_shards = False
        self._stages_by_count: dict[int, list[range]] = {}
        self._loads: dict[BatchSplitter, tuple[Load, int, int]] = {}

    def estimate(self, config: Config, world_size: int, nodes: int) -> Estimate:
        """`config` may differ from the first in its layout and micro-batches. Refuses what is known not to run."""
        layout = config.distributed
        dims = layout.dims(world_size)
        flat = _takes_flat_batches(self.model, layout)
        if self._reference:
            with blaming_the_reference(config):
                flat &= _takes_flat_batches(self._reference, layout) or not self.teacher
                if layout.pp_size > 1:
                    Pipeline.of(self._reference.model, layout, BlockOutputs((), streams=1))
        if layout.shards_weights(world_size) and not self._optimizer_shards:
            check_optimizer(config.optimizer, _CPU, is_sharded=True, groups=config.param_groups)
            self._optimizer_shards = True
        footprint, repeats_work = self.footprint(config)
        splitter = splitter_of(config, self._source, dims.dp_size, self._device, flat)
        load, tokens, rounds = self._load(splitter)
        work = (tokens / layout.cp_size / layout.tp_size + rounds * _TOKENS_OF_OVERHEAD[self._device]) / layout.pp_size
        time = work * slowdown(layout, world_size, nodes, load.micro_batches, repeats_work, self._idle_experts)
        memory = footprint.memory(layout, dims, load, self._stages(layout))
        of_images = self._tower.held(load, layout)
        memory = memory._replace(activations=memory.activations + of_images, peak=memory.peak + of_images)
        memory = self._with_sampling(self._with_reference(memory, dims, load), config, dims)
        return Estimate(config, dims.dp_size, load, memory, time)

    def _resident_models(self, config: Config) -> tuple[int, float]:
        """The parameters and the bytes of GRPO's reference and of reward models, which stay in memory."""
        judges = self._sampling.reward_models if self._sampling else []
        count, size = sum(build_empty(source).num_parameters() for _, _, source in judges), self.dtype.itemsize
        if not (isinstance(config.method, GrpoConfig) and config.method.beta):
            return count, size * count
        reference = self._reference or self.model
        return count + reference.model.num_parameters(), size * count + stored_bytes(reference, size)

    def _with_sampling(self, memory: Memory, config: Config, dims: ParallelDims) -> Memory:
        if self._sampling is None:
            return memory
        size, resident = self.dtype.itemsize, self._resident_bytes / _cuts(dims)
        memory = memory._replace(weights=memory.weights + resident, peak=memory.peak + resident)
        if config.generation.vllm:
            return memory
        is_lent = _cuts(dims) * dims.ep_size == 1 and config.distributed.strategy != "megatron_fsdp"
        cast = sum(size * weight.numel() for weight in self.model.parameters() if weight.requires_grad and size < 4)
        copy = cast if is_lent else stored_bytes(self.model, size)
        sampling = copy + self._batch_of_replies(config, dims.world_size)
        peak = memory.runtime + memory.weights + memory.gradients + memory.optimizer + sampling
        return memory._replace(sampling=sampling, peak=max(memory.peak, peak))

    def _batch_of_replies(self, config: Config, world_size: int) -> float:
        assert self._sampling is not None
        generation, costs, needs = config.generation, Costs.of(self._source.config, self.dtype), [0]
        asked = [([question.ids for _, question in self._sampling.held_out], 1)]
        if self.corpus.kind.prompts:
            steps = range(1, len(self.first_batches) + 1)
            asked += [([one.input_ids for one in self.batches[step]], replies_per_prompt(config)) for step in steps]
        for prompts, each in (pair for pair in asked if pair[0]):
            replies = min(math.ceil(len(prompts) * each / world_size), MOST_REPLIES[self._device])
            common = min(common_prefix(prompts[0], other) for other in prompts) * self.model.path.flat
            count = math.ceil(replies / each) if self.model.path.flat else replies
            needs.append(costs.of_batch(count, max(map(len, prompts)), common, replies, generation.max_new_tokens))
        # `plan` may be asked about GPUs on a machine that has none.
        has_device = self._device == "cpu" or torch.cuda.is_available()
        budget = default_budget(torch.device(self._device)) if has_device else _BUDGET_OF_A_LARGE_GPU
        return min(max(needs), generation.memory_gib * 2**30 if generation.memory_gib else budget)

    def _with_reference(self, memory: Memory, dims: ParallelDims, load: Load) -> Memory:
        size = self.dtype.itemsize
        weights = stored_bytes(self._reference, size) / _cuts(dims) if self._reference else 0
        if self.teacher is None:  # A reference is gone before the optimizer has any state.
            scoring = memory.runtime + memory.weights + memory.gradients + memory.buffers + weights
            return memory._replace(peak=max(memory.peak, scoring)) if weights else memory
        # Its hidden states wait for the student's passes. Where it is sharded, its head is kept a second time.
        rows = load.labels * load.micro_batches / dims.cp_size
        rows += self.teacher.vocab_size / dims.tp_size * (dims.shard_size * dims.tp_size > 1)
        buffers = size * rows * self.teacher.hidden_size
        return memory._replace(
            weights=memory.weights + weights, buffers=memory.buffers + buffers, peak=memory.peak + weights + buffers
        )

    def _stages(self, layout: DistributedConfig) -> list[range]:
        if layout.pp_size == 1:
            return [range(len(self.kept))]
        if layout.pipeline_stages not in self._stages_by_count:
            # Where the model is cut does not depend on what its blocks return.
            stages = Pipeline.of(self.model.model, layout, BlockOutputs((), streams=1)).stages
            self._stages_by_count[layout.pipeline_stages] = [stage.blocks for stage in stages]
        return self._stages_by_count[layout.pipeline_stages]

    def footprint(self, config: Config) -> tuple[Footprint, bool]:
        """With it, whether the ranks of a tensor-parallel group have to repeat some work."""
        size, ep_size = key = config.distributed.tp_size, config.distributed.ep_size
        if key not in self._footprints:
            check_experts_divide(self.model.model, ep_size)
            with silenced():
                plan = tensor_plan.choose_plan(self.model.model, config.distributed, lambda _: None) if size > 1 else {}
            repeats_work = Style.ROWWISE_SPLIT_INPUT in plan.values()
            dims = ParallelDims(tp_size=size, ep_size=ep_size)
            self._footprints[key] = Footprint(self.model, self.kept, plan, dims, self._setting), repeats_work
        return self._footprints[key]

    def _load(self, splitter: BatchSplitter) -> tuple[Load, int, int]:
        """With it, the tokens and the micro-batches of the busiest rank in the first steps."""
        if splitter not in self._loads:
            steps = [splitter.split(samples, self._group_size) for samples in self.first_batches]
            everyones = [batch for by_rank in steps for of_rank in by_rank for batch in of_rank]
            tokens = max(map(len, everyones), default=0)
            labels = max((len(batch.labels) for batch in everyones), default=0)
            if len(steps) < self.total_steps:  # A later step may hold the longest sample.
                tokens = max(tokens, int(self.corpus.longest * (GROUP_ALLOWANCE if self._group_size > 1 else 1)))
                labels = max(labels, *(int(part.store.label_counts.max()) for part in self.corpus.train))
            longest = [int(batch.positions.max()) + 1 for batch in everyones]
            tiled = max((length for length in longest if length <= tiles.LONGEST), default=0)
            busiest = [batch for by_rank in steps for batch in by_rank[0]]
            load = Load(tokens, labels, max(1, *(len(by_rank[0]) for by_rank in steps)), self.corpus.longest, tiled)
            load = load._replace(image_tokens=max((image_tokens(batch) for batch in everyones), key=sum, default=()))
            self._loads[splitter] = load, sum(map(len, busiest)), len(busiest)
        return self._loads[splitter]


def _frozen_model(source: ModelSource, longest: int) -> LanguageModel:
    probe = Probe(replace(source, nf4=source.nf4 or source.stored_nf4), _CPU)
    return probe.checked_model(probe.choose_path(longest)).requires_grad_(False)


def _cuts(dims: ParallelDims) -> int:
    """Among how many ranks a frozen model is divided."""
    return dims.shard_size * dims.tp_size * dims.pp_size


def _takes_flat_batches(model: LanguageModel, layout: DistributedConfig) -> bool:
    if layout.cp_size > 1 and not model.path.flat:
        raise UserError("distributed.cp_size: this model runs one whole sample at a time. Use 1.")
    return model.path.flat


def _optimizer_bytes(updates: Updates, model: nn.Module) -> float:
    """The mean state per trained element."""
    by_kind: dict[tuple[str, bool], float] = {}
    total, elements, under_muon = 0.0, 0, is_muon(updates.config)
    for name, weight in model.named_parameters():
        config = updates.config.with_group(updates.groups[name]) if name in updates.groups else updates.config
        is_adamws = under_muon and name not in updates.matrices  # Muon leaves a vector to AdamW too.
        if (kind := (repr(config), is_adamws)) not in by_kind:
            by_kind[kind] = _state_bytes(config, (256 * 256,) if is_adamws else (256, 256))
        total += by_kind[kind] * weight.numel() * weight.requires_grad
        elements += weight.numel() * weight.requires_grad
    return total / elements


def _state_bytes(config: OptimizerConfig, shape: tuple[int, ...]) -> float:
    """Per element, as a step on a toy weight leaves it."""
    optimizer = toy_optimizer(config, shape)
    optimizer.step()
    state = [value for of_weight in optimizer.state.values() for value in of_weight.values()]
    return round(sum(value.nbytes for value in state if isinstance(value, Tensor)) / math.prod(shape), 2)
