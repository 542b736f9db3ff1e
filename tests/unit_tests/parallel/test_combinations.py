"""Generated combinations of sharder, LoRA targets, tied weights and frozen parts, each over three updates."""

import random
import re
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from meshtune.components.parallel import megatron_compat
from tests import reference
from tests.harness import Job, record
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows
from tests.unit_tests.model.test_lora import as_overrides, stock_training

MEGATRON = "distributed.strategy=megatron_fsdp"
SHARDERS = [
    "distributed.strategy=fsdp2",
    "distributed.strategy=ddp",
    *(f"{MEGATRON} distributed.zero_dp_strategy={stage}" for stage in range(4)),
]
TP, CP, REPLICAS = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "dp_replicate"))
AXES = {2: ["", "", CP, TP], 4: [REPLICAS, TP]}
# What has no adapter and is not saved is frozen: the first block, the last, both, or all that lies around them.
TARGETS = ["embed_tokens", "lm_head", "q_proj", "layers.0.mlp.up_proj", "layers.1.self_attn.o_proj"]
SAVED = ["embed_tokens", "lm_head", "model.norm", "layers.0.input_layernorm"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@dataclass
class Case:
    tied: bool
    lora: dict | None
    layout: str
    validates: bool = False

    @property
    def overrides(self):
        return f"{self.layout} peft.dim=4 peft.alpha=8 {as_overrides(self.lora)}" if self.lora else self.layout


def generated_cases(seed, world_size, count):
    generator, cases = random.Random(seed), []
    while len(cases) < count:
        sharder, axis = SHARDERS[-1 - len(cases) % len(SHARDERS)], generator.choice(AXES[world_size])
        targets = generator.sample(TARGETS, generator.randint(1, 2))
        saved = [name for name in generator.sample(SAVED, generator.randint(0, 2)) if name not in targets]
        lora = {"target_modules": targets, "modules_to_save": saved, "use_dora": generator.random() < 0.3}
        if (lora["use_dora"] and axis == TP) or (axis == REPLICAS and sharder.endswith("=0")):
            continue  # These are refused.
        switches = (
            f"step_scheduler.local_batch_size={generator.choice([1, 'auto'])} "
            f"distributed.activation_checkpointing={generator.random() < 0.3}"
        )
        tied, trains_all, validates = (generator.random() < share for share in (0.5, 0.1, 0.5))
        cases.append(Case(tied, None if trains_all else lora, f"{sharder} {axis} {switches}", validates))
    return cases


def tied_and_untied(folder):
    rows = random_rows(9, longest=12)
    create = partial(Job.create, rows=rows, batch_size=4)
    return {tied: create(folder / str(tied), tie_word_embeddings=tied) for tied in (False, True)}


def trace(job, case):
    """From adapters that are not zero. If the case validates, each step's rows are first run without gradients."""
    trainer, validation_losses = job.trainer(case.overrides), []
    generator, shapes = torch.Generator().manual_seed(0), trainer.engine.sharder.shapes
    zeros = [name for name in shapes if re.search("lora_B|lora_embedding", name)]
    trainer.engine.sharder.load((name, 0.1 * torch.randn(shapes[name], generator=generator)) for name in zeros)
    compute_gradients = trainer.compute_gradients

    def validate_and_compute_gradients(step):
        samples = trainer.batches[step]
        loss_sum = trainer.engine.step.evaluate(trainer.engine.splitter.split(samples)[trainer.mesh.dp_rank]).item()
        validation_losses.append(loss_sum / sum(sample.num_label_tokens for sample in samples))
        return compute_gradients(step)

    if case.validates:
        trainer.compute_gradients = validate_and_compute_gradients
    return record(trainer), validation_losses


def traces(jobs, cases):
    return [trace(jobs[case.tied], case) for case in cases]


def assert_trains_as_the_reference(job, case, found, validation_losses):
    expected = stock_training(job, found.initial, **case.lora) if case.lora else job.expected()
    assert len(expected.losses) == 3
    reference.assert_same_training(found, expected, str(case))
    if case.validates:
        assert validation_losses == pytest.approx(expected.losses, rel=reference.GRADIENT_TOLERANCE), case


@pytest.mark.parametrize(("world_size", "count"), [(2, 12), (4, 2)])
def test_any_combination_trains_as_the_reference(tmp_path, world_size, count):
    jobs, cases = tied_and_untied(tmp_path), generated_cases(0, world_size, count)
    if world_size == 2:  # Megatron-FSDP keeps no buffer for a frozen weight at stage 0, here one that TP has cut.
        cases.append(Case(False, {"target_modules": ["q_proj"]}, f"{SHARDERS[2]} {TP}"))
    for case, found in zip(cases, run_on_ranks(world_size, traces, jobs, cases)[0], strict=True):
        assert_trains_as_the_reference(jobs[case.tied], case, *found)


def traces_with_and_without_the_early_gather(job, case):
    fixed = trace(job, case)
    megatron_compat._gather_root_weights_first = lambda wrapper: None
    return fixed, trace(job, case)


def test_an_adapter_on_the_embedding_is_not_an_update_late_under_megatron(job):
    case = Case(True, {"target_modules": ["embed_tokens"]}, MEGATRON)
    fixed, unfixed = run_on_ranks(2, traces_with_and_without_the_early_gather, job, case)[0]
    assert_trains_as_the_reference(job, case, *fixed)
    with pytest.raises(AssertionError, match="step 2"):
        assert_trains_as_the_reference(job, case, *unfixed)
