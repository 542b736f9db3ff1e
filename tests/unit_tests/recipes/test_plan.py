import re

import pytest
import torch

from meshtune import load_config
from meshtune.cli import main
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.sample import Sample
from meshtune.components.model.attention import segments, tiles
from meshtune.components.model.forward_context import ForwardContext
from meshtune.components.model.structure import blocks
from meshtune.components.parallel import shards
from meshtune.components.planning.footprint import Load
from meshtune.recipes.estimator import Estimator
from tests.harness import Job
from tests.ranks import run_on_ranks
from tests.tiny_models import random_rows, save_tiny_model

LARGE = (
    "model={config: {model_type: llama, vocab_size: 128256, hidden_size: 2048, intermediate_size: 2048, "
    "num_hidden_layers: 8, num_attention_heads: 32, num_key_value_heads: 8}}"
)


def estimate(job, overrides, world_size=1):
    config = load_config(job.yaml, overrides.split())
    return Estimator(config, "cpu").estimate(config, world_size, nodes=1)


def held(job, cases):
    """The bytes of weights, gradients and optimizer state on this rank."""
    found = []
    for case in cases:
        trainer = job.trainer(case)
        result = trainer.compute_gradients(1)
        gradients = sum(shard.grad.nbytes for shard in trainer.engine.sharder.trainable.values())
        trainer.apply_gradients(1, result)
        state = sum(value.nbytes for slots in trainer.engine.optimizer.state.values() for value in slots.values())
        found.append(
            (sum(shards.local(tensor).nbytes for tensor in trainer.engine.sharder.tensors.values()), gradients, state)
        )
    return found


def test_weights_gradients_and_optimizer_state_are_what_a_rank_holds(job):
    cases = ["", "distributed.strategy=ddp", "distributed.tp_size=2", "distributed.cp_size=2 peft.dim=4 precision=bf16"]
    cases += ["distributed.pp_size=2", "peft.dim=4 quantization.load_in_4bit=true"]
    experts = (
        f"model.pretrained_model_name_or_path={save_tiny_model('mixtral', job.folder / 'moe')} distributed.ep_size=2"
    )
    cases += [f"{experts} distributed.strategy=ddp", f"{experts} {cases[-1]}"]
    for case, found in zip(cases, map(max, *run_on_ranks(2, held, job, cases)), strict=True):
        # An odd vocabulary does not halve evenly.
        assert estimate(job, case, 2).memory[:3] == pytest.approx(found, rel=0.01), case


@pytest.mark.parametrize(
    ("model", "overrides", "length"),
    [
        ("gpt2", "", 200),
        ("qwen3", "peft.dim=4", 200),
        ("mixtral", "", 600),
        ("mixtral", "peft.dim=4", 600),
        ("gpt2", "model.overrides.attn_pdrop=0.1", 600),
        ("gpt2", "model.overrides.attn_pdrop=0.1", 200),
    ],
)
def test_activations_measured_on_few_tokens_are_those_of_a_real_pass(tmp_path, model, overrides, length):
    job = Job.create(tmp_path, model, num_hidden_layers=3, max_position_embeddings=600)
    trainer, tokens = job.trainer(overrides), torch.arange(length).numpy() % 127
    weights = {weight.untyped_storage().data_ptr() for weight in trainer.engine.sharder.tensors.values()}
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    *_, last = blocks(trainer.engine.model.model).values()
    last.forward = hooked(last.forward, keep)
    batch = MicroBatch.of_sample(Sample(tokens, tokens))
    trainer.engine.sharder.module(batch, context := ForwardContext(batch.segments))
    # A pass has one strip of the mask, however many blocks keep a view of it.
    strip = context.once(segments._mask_strip, None, torch.float32, torch.device("cpu"))
    saved.pop(strip.untyped_storage().data_ptr(), None)
    real = sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)
    footprint, _ = Estimator(trainer.config, "cpu").footprint(trainer.config)
    load = Load(length, length, 1, length, longest_tiled=length if length <= tiles.LONGEST else 0)
    kept = footprint.kept_by_block(trainer.config.distributed, load, [2])
    assert kept == pytest.approx([real], rel=0.03)


def hooked(forward, keep):
    def run(*args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return forward(*args, **kwargs)

    return run


def plan(job, capsys, *words):
    assert main(["plan", "--config", str(job.yaml), *words]) == 0
    return capsys.readouterr().out


def test_the_counts_need_no_weights_and_nothing_is_written(job, capsys):
    count = sum(weight.numel() for weight in job.trainer().engine.sharder.trainable.values())
    (job.model / "model.safetensors").unlink()
    shown = plan(job, capsys, "step_scheduler.num_epochs=2", "distributed.tp_size=2", "--world-size=3")
    assert re.search(rf"Parameters +{count:,},", shown) and re.search(r"Steps +6,", shown)
    assert re.search(rf"Tokens +{2 * sum(len(row['input_ids']) for row in job.rows):,},", shown)
    assert "does not divide the world size of 3" in shown and "Best: distributed." in shown
    assert not job.output.exists()


def test_the_best_overrides_make_a_config_that_did_not_fit_one_that_does(tmp_path, capsys):
    job = Job.create(tmp_path, rows=random_rows(8, longest=2000))
    words = [LARGE, "--device=cuda", "--world-size=4", "--memory=8", "distributed.strategy=ddp"]
    shown = plan(job, capsys, *words)
    assert "does not fit in 8 GiB" in shown and "has the last word" in shown
    again = plan(job, capsys, *words, *re.search(r"Best: (.*)", shown)[1].split())
    assert "This fits in 8 GiB" in again and "Best: the config as it is" in again


def test_no_layout_is_proposed_that_is_known_not_to_run(job, capsys):
    def tp_sizes(*words):
        return set(re.findall(r"^(?:ddp|fsdp2) +\d+ +(\d+)", plan(job, capsys, "--world-size=2", *words), re.M))

    assert (tp_sizes(), tp_sizes("peft.use_dora=true")) == ({"1", "2"}, {"1"})
    assert "No layout fits" in plan(job, capsys, "--memory=0.01")
