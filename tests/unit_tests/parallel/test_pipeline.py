import itertools
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from meshtune import FinetuneRecipe, UserError, load_config
from meshtune.components.model import weights
from meshtune.components.parallel import shards
from meshtune.components.parallel.pipeline_split import balanced
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job, held_share, record
from tests.ranks import run_on_ranks
from tests.sweeps import exhaustive
from tests.tiny_models import random_rows
from tests.unit_tests.checkpoint.test_resume import run_until, stored
from tests.unit_tests.model import test_lora

PP2, PP4 = "distributed.pp_size=2", "distributed.pp_size=4"
TP, CP, SP = "distributed.tp_size=2", "distributed.cp_size=2", "distributed.sequence_parallel=true"
DDP, AC = "distributed.strategy=ddp", "distributed.activation_checkpointing=true"
ONE_F_ONE_B, GPIPE, INTERLEAVED = SCHEDULES = [
    f"distributed.pipeline.pp_schedule={name}" for name in ("1f1b", "gpipe", "interleaved1f1b")
]
SINGLES = "step_scheduler.local_batch_size=1"


def two_steps(folder, model="llama", layers=4, **changes):
    """The second step has one row: fewer than there are stages, and of another length."""
    return Job.create(folder, model, rows=random_rows(7), batch_size=6, num_hidden_layers=layers, **changes)


@pytest.mark.parametrize(("tied", "world_size"), [(False, 2), (True, 4), *exhaustive((True, 2), (False, 4))])
def test_every_schedule_on_every_layout(tmp_path, tied, world_size):
    layouts = [PP2] if world_size == 2 else [PP4, PP2, f"{PP2} {TP}", f"{PP2} {CP}"]
    job = two_steps(tmp_path, "llama" if tied else "qwen3", layers=5)
    cases = [f"{layout} {schedule} {SINGLES}" for layout in layouts for schedule in SCHEDULES]
    assert job.expected().norms[0] > 1, "clipping has to bite"
    for case, traces in zip(cases, zip(*job.check(world_size, cases), strict=True), strict=True):
        assert sum(held_share(trace, "_proj") for trace in traces) == pytest.approx(1), case
        assert sum(held_share(trace, "embed_tokens") for trace in traces) == pytest.approx(1 + tied), case


def test_with_the_other_features(tmp_path):
    job = two_steps(tmp_path, "qwen3", tie_word_embeddings=True)
    cases = [f"{TP} {SP} {AC}", f"{TP} {SP} {INTERLEAVED}", f"{DDP} {SINGLES}", f"{DDP} {SINGLES} {INTERLEAVED} {AC}"]
    job.check(4, [f"{PP2} {case}" for case in cases])


@pytest.mark.parametrize("model", ["gemma2", "gpt2", "qwen3_next", *exhaustive("granite", "cohere", "opt", "mixtral")])
def test_models_that_scale_cap_or_mix_their_layers(tmp_path, model):
    Job.create(tmp_path, model, rows=random_rows(7), batch_size=6).check(2, [PP2])


def test_adapters(tmp_path):
    job = two_steps(tmp_path)
    test_lora.check(job, 4, [f"{PP2} {TP} {SP}", f"{PP2} {INTERLEAVED} {AC}"])
    for layer in (0, 3):  # One stage has nothing to train.
        name = f"layers.{layer}.mlp.up_proj"
        test_lora.check(job, 2, [f"{PP2} peft.target_modules=[{name}]"], target_modules=[name])


def test_bf16_is_as_close_as_in_one_process(tmp_path):
    job = two_steps(tmp_path)
    (alone,), (piped,) = (run_on_ranks(n, job.traces, [f"precision=bf16 distributed.pp_size={n}"])[0] for n in (1, 2))
    expected = job.expected().gradients[0]
    errors = [max(reference.gradient_errors(trace.gradients[0], expected).values()) for trace in (alone, piped)]
    assert 1e-4 < errors[1] <= 2 * errors[0]


def embedding_after_training(job):
    trainer = job.trainer(f"{PP2} {SINGLES}")
    record(trainer)
    model = trainer.engine.model.model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return shards.local(model.lm_head.weight)


def test_the_two_copies_of_a_tied_weight_stay_bit_equal(job):
    assert torch.equal(*run_on_ranks(2, embedding_after_training, job))


def layers_read(job):
    read, keys = weights._read, []
    weights._read = lambda wanted, files: keys.extend(wanted) or read(wanted, files)
    job.trainer(PP2)
    return sorted({int(number) for key in keys for number in re.findall(r"layers\.(\d+)", key)})


@pytest.mark.parametrize(("vocabulary", "expected"), [(127, [[0, 1, 2], [3, 4, 5]]), (1100, [[0, 1, 2, 3], [4, 5]])])
def test_a_stage_reads_only_its_own_blocks_and_a_large_head_leaves_it_fewer(tmp_path, vocabulary, expected):
    assert run_on_ranks(2, layers_read, two_steps(tmp_path, layers=6, vocab_size=vocabulary)) == expected


@pytest.mark.parametrize("seed", range(40))
def test_no_other_cut_has_a_cheaper_slowest_stage(seed):
    generator = np.random.default_rng(seed)
    costs, count = generator.integers(1, 20, generator.integers(2, 10)).tolist(), int(generator.integers(2, 6))
    runs = balanced(costs, count)
    assert [index for run in runs for index in run] == list(range(len(costs)))
    assert len(runs) == count
    assert runs[0]
    assert runs[-1]
    assert sum(map(bool, runs)) == min(count, len(costs))
    cuts = itertools.combinations_with_replacement(range(len(costs)), count - 1)
    best = min(max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cut, None])) for cut in cuts)
    assert max(sum(costs[index] for index in run) for run in runs) == best


@pytest.mark.parametrize("model", ["mixtral", *exhaustive("llama")])
def test_checkpoints_move_between_pipeline_sizes_bit_for_bit(tmp_path, model):
    job = Job.create(tmp_path, model, num_hidden_layers=4)
    common = "step_scheduler.max_steps=9 optimizer._target_=torch.optim.NAdam"
    run_until(job, common, 2)
    expected, source = stored(job.output / "checkpoints/step_2"), job.output
    for index, (world_size, layout) in enumerate([(2, f"{PP2} {INTERLEAVED}"), (4, f"{PP2} {TP}"), (1, "")]):
        overrides = f"{common} {layout} checkpoint.restore_from={source} output_dir={tmp_path}/{index}"
        run_on_ranks(world_size, save_again, job, overrides)
        source = tmp_path / str(index)
        torch.testing.assert_close(stored(source / "checkpoints/step_2"), expected, rtol=0, atol=0)


def save_again(job, overrides):
    recipe = FinetuneRecipe(load_config(job.yaml, overrides.split()))
    recipe.setup()
    recipe._record.open()
    recipe._record.end_step(2, save=True)
    recipe._record.close()


@pytest.mark.parametrize("extra", ["", "peft.dim=4 peft.modules_to_save=[norm]"], ids=["full", "lora"])
def test_a_whole_run_validates_resumes_and_exports(tmp_path, extra):
    job = Job.create(tmp_path, rows=random_rows(22), num_hidden_layers=4)
    common = f"dataset.validation_share=0.15 step_scheduler.val_every_steps=1 {extra}"
    job.run(f"{common} output_dir={tmp_path}/alone")
    run_on_ranks(2, run_until, job, f"{common} {PP2} {INTERLEAVED}", 1)
    run_on_ranks(2, job.run, f"{common} {PP2}")
    for key in ("loss", "grad_norm", "val_loss"):
        found, expected = ([line[key] for line in job.metrics(key, run)] for run in (None, tmp_path / "alone"))
        assert len(found) == 3
        assert found == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(job.final_weights(), job.final_weights(tmp_path / "alone"), rtol=0, atol=1e-6)
    models = [AutoModelForCausalLM.from_pretrained(run / "final") for run in (job.output, tmp_path / "alone")]
    torch.testing.assert_close(*(model(test_lora.TOKENS).logits for model in models))


def verdicts(job):
    config = load_config(job.yaml, [PP2])
    passed = verify(config)
    torch.distributed.all_reduce = skipping_subgroups(torch.distributed.all_reduce)
    return passed, verify(config)


def skipping_subgroups(all_reduce):
    return lambda tensor, *args, group=None, **kwargs: None if group else all_reduce(tensor, *args, **kwargs)


def test_verify_passes_and_would_see_a_tied_gradient_that_is_not_summed(job):
    assert run_on_ranks(2, verdicts, job)[0] == (True, False)


def refusal_when_blocks_share_more_than_hidden_states(job):
    forward, first_input = modeling_llama.LlamaDecoderLayer.forward, {}

    def with_skip_connection(self, hidden, position_embeddings, **others):
        first = first_input.setdefault(position_embeddings[0], hidden)
        return forward(self, hidden + first, position_embeddings=position_embeddings, **others)

    modeling_llama.LlamaDecoderLayer.forward = with_skip_connection
    return job.refusals([PP2])[0]


def test_a_model_that_cannot_be_cut_is_refused(job):
    message = run_on_ranks(2, refusal_when_blocks_share_more_than_hidden_states, job)[0]
    assert re.match(r"Pipeline parallelism would not be exact.*pp_size=1", message)


def test_skipping_blocks_at_random_is_refused(tmp_path):
    for message in run_on_ranks(2, Job.create(tmp_path, "opt", layerdrop=0.1).refusals, [PP2, ""])[0]:
        assert "model.overrides.layerdrop=0.0" in message


def test_megatron_fsdp_is_refused_naming_what_works(job):
    with pytest.raises(UserError, match="strategy: fsdp2"):
        load_config(job.yaml, [PP2, "distributed.strategy=megatron_fsdp"])
