"""With images, every layout trains as the stock model does on each chat alone."""

import pytest
import torch
from transformers.activations import ACT2FN

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.model.attention import tiles
from meshtune.components.model.patching import tower
from meshtune.components.model.tower import encoders
from tests import reference
from tests.harness import record
from tests.ranks import run_on_ranks
from tests.tiny_vision import FAMILIES, image_rows
from tests.unit_tests.vision.helpers import TRAINED, ImageJob

TP, CP, PP = (f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))
# With one sample in a micro-batch, some passes of a rank have no image while the other rank's have.
FSDP2 = "step_scheduler.local_batch_size=1"


def traces(cases):
    return [job.trace(overrides) for job, overrides in cases]


def check(folder, world_size, cases):
    """Each case is a family and overrides."""
    jobs = {family: ImageJob.create(folder / family, family) for family in dict(cases)}
    found = run_on_ranks(world_size, traces, [(jobs[family], case) for family, case in cases], timeout=590)[0]
    kinds = {(family, TRAINED in case) for family, case in cases}
    expected = {(family, trains): jobs[family].expected(trains) for family, trains in kinds}
    for (family, case), trace in zip(cases, found, strict=True):
        reference.assert_same_training(trace, expected[family, TRAINED in case], f"{family} {case}")


@pytest.mark.parametrize("family", FAMILIES)
def test_one_process_on_the_fast_path(tmp_path, family):
    job = ImageJob.create(tmp_path, family)
    for trains in (False, True):
        trainer = job.trainer(TRAINED * trains)
        assert trainer.engine.model.path.flat and trainer.engine.model.path.shortcuts
        reference.assert_same_training(record(trainer), job.expected(trains), family)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_frozen_tower_encodes_images_side_by_side_on_copies_of_itself(tmp_path, two_threads, family):
    job = ImageJob.create(tmp_path, family)
    trainer, calls = job.trainer("step_scheduler.local_batch_size=6"), []
    (encoder,) = encoders(trainer.engine.model.model).values()
    layer = next(module for module in encoder.modules() if isinstance(module, torch.nn.Linear))
    layer.register_forward_hook(lambda module, *_: calls.append((module is layer, torch.get_num_threads())))

    reference.assert_same_training(record(trainer), job.expected(), family)

    assert (False, 1) in calls and set(calls) <= {(False, 1), (True, 2)}
    assert torch.get_num_threads() == 2


def test_a_lone_image_is_encoded_without_a_copy_of_the_tower(tmp_path, two_threads):
    trainer, calls = ImageJob.create(tmp_path, "llava", image_rows(tmp_path / "images", 1)).trainer(), []
    (encoder,) = encoders(trainer.engine.model.model).values()
    layer = next(module for module in encoder.modules() if isinstance(module, torch.nn.Conv2d))
    layer.register_forward_hook(lambda module, *_: calls.append((module is layer, torch.get_num_threads())))
    trainer.compute_gradients(1)
    assert calls == [(True, 2)]


def test_a_step_encodes_its_images_alike_whatever_came_before(tmp_path, two_threads):
    """A resumed run has to get the same bits, and those may depend on the number of threads."""
    first, second, *_, third = image_rows(tmp_path / "images", 10)
    job = ImageJob.create(tmp_path, "llava", [first, second, second, third], batch_size=2)
    trainer, threads = job.trainer(), []
    trainer.load_initial_weights()
    (encoder,) = encoders(trainer.engine.model.model).values()
    layer = next(module for module in encoder.modules() if isinstance(module, torch.nn.Conv2d))
    layer.register_forward_hook(lambda *_: threads.append(torch.get_num_threads()))
    for step in (1, 2):
        trainer.compute_gradients(step)
    assert threads == [1] * 4


def test_each_axis_with_the_hazard_that_it_has_to_carry(tmp_path):
    cases = [("llava", f"{FSDP2} {TRAINED}"), ("idefics3", f"{TP} {TRAINED}"), ("gemma3", f"{CP} {TRAINED}")]
    cases += [("qwen3_vl", f"{CP} {TRAINED}"), ("qwen3_vl", f"{PP} {TRAINED}"), ("idefics3", PP)]
    check(tmp_path, 2, cases)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_on_each_axis(tmp_path, family):
    check(tmp_path, 2, [(family, f"{axis} {tower}") for axis in (FSDP2, TP, CP, PP) for tower in ("", TRAINED)])


@pytest.mark.exhaustive
def test_axes_together_and_the_other_sharders(tmp_path):
    cases = [("gemma3", f"{TP} {CP}"), ("qwen3_vl", f"{PP} {CP}"), ("qwen3_vl", f"{PP} {FSDP2}")]
    cases += [("llava", f"{TP} distributed.sequence_parallel=true"), ("llava", f"{TP} distributed.use_hf_tp_plan=true")]
    cases += [("idefics3", f"distributed.strategy={name} {FSDP2}") for name in ("ddp", "megatron_fsdp")]
    cases += [("qwen2_5_vl", "distributed.dp_replicate_size=2 distributed.activation_checkpointing=true")]
    check(tmp_path, 4, [(family, f"{case} {TRAINED}") for family, case in cases])


def test_a_rank_that_never_gets_an_image_trains_only_the_projector_in_step_with_the_other(tmp_path):
    rows = [image_rows(tmp_path / "images", 10)[index] for index in (0, 3, 5, 4)]
    job = ImageJob.create(tmp_path, "llava", rows, batch_size=2)
    case = "model.freeze=[vision_tower,language_model,lm_head]"
    found, alone = run_on_ranks(2, job.trace, case)[0], job.trace(case)
    assert all("projector" in name for name in found.final)
    reference.assert_same_training(found, alone)


def test_an_image_block_is_bidirectional_in_the_kernel_for_long_samples_too(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "LONGEST", 0)
    job = ImageJob.create(tmp_path, "gemma3")
    trainer = job.trainer(TRAINED)
    assert trainer.engine.model.path.flat
    reference.assert_same_training(record(trainer), job.expected(trains_tower=True))


@pytest.mark.parametrize("name", ["gelu_pytorch_tanh", "gelu_new", "gelu", "quick_gelu", "gelu_10"])
def test_only_the_tanh_form_of_gelu_is_replaced_in_a_tower(name):
    activation, values = ACT2FN[name], torch.linspace(-12, 12, 300_001)
    expected = activation(values.double()).float()
    tower.fuse(torch.nn.Sequential(torch.nn.Linear(1, 1), activation, torch.nn.Linear(1, 1)))
    assert ("forward" in vars(activation)) == (name in ("gelu_pytorch_tanh", "gelu_new"))
    torch.testing.assert_close(activation(values), expected, atol=2e-6, rtol=0)


def test_the_plain_path_takes_images_too(tmp_path, monkeypatch):
    monkeypatch.setattr("meshtune.components.engine.probe.rope_depends_on_length", lambda *_: True)
    job = ImageJob.create(tmp_path, "qwen3_vl")
    trainer = job.trainer(TRAINED)
    assert not trainer.engine.model.path.flat
    reference.assert_same_training(record(trainer), job.expected(trains_tower=True))


def test_the_padding_of_sequence_parallelism_leaves_m_rope_on_the_plain_path(tmp_path):
    trainer = ImageJob.create(tmp_path, "qwen3_5", image_rows(tmp_path / "images", 1)).trainer()
    model, batch = trainer.engine.model, MicroBatch.of_sample(trainer.batches[1][0])
    assert not model.path.flat
    torch.testing.assert_close(model(batch.padded(1)), model(batch))


@pytest.mark.parametrize(("micro_batch", "tower"), [(1, ""), (6, TRAINED)])
def test_an_image_is_encoded_once_and_is_part_of_the_shared_prefix(tmp_path, micro_batch, tower):
    # One image under four texts, two of which differ before it. The other stands behind the same tokens as the first.
    rows = [image_rows(tmp_path / "images", 10)[index] for index in (0, 1, 2, 6, 8)]
    job = ImageJob.create(tmp_path, "llava", rows)
    trainer, encoded = job.trainer(f"step_scheduler.local_batch_size={micro_batch} {tower}"), []
    (encoder,) = encoders(trainer.engine.model.model).values()
    first_layer = next(module for module in encoder.modules() if isinstance(module, torch.nn.Conv2d))
    first_layer.register_forward_hook(lambda _, given, __: encoded.extend(given[0]))

    result = trainer.compute_gradients(1)

    assert len(encoded) == 2
    first = trainer.batches[1][0].images[0]
    saved = result.num_tokens - result.num_computed_tokens
    assert (saved > first.stop + len(rows)) == (micro_batch > 1)
