import pytest
import torch

from meshtune import UserError, load_config
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job
from tests.tiny_models import random_pairs

LOSSES = """
import torch

def worst_samples(log_probs, labels, temperature=1.0):
    # Each sample's weight depends on all the others, and the last token counts double.
    losses = torch.stack([-(scores * (1 + (ids == ids[-1]))).mean() for scores, ids in zip(log_probs, labels)])
    return {"loss": (losses / temperature).logsumexp(0), "worst": losses.max()}

def dpo(log_probs, reference):
    ratios = torch.stack([(ours - theirs).sum() for ours, theirs in zip(log_probs, reference)])
    return -torch.nn.functional.logsigmoid(0.1 * (ratios[0::2] - ratios[1::2])).mean()

def vector(log_probs): return torch.stack([scores.sum() for scores in log_probs])
def number(log_probs): return 1.0
def detached(log_probs): return log_probs[0].sum().detach()
def noisy(log_probs): return log_probs[0].sum() * torch.rand(())
def in_place(log_probs): return torch.cat(log_probs).exp().sub_(1).square().mean()
def of_eight(log_probs): return vector(log_probs) @ torch.ones(8).double()
def lead(log_probs, reference): return {"loss": (vector(reference) - vector(log_probs)).mean(), "odd": float("nan")}
def failing(log_probs): return 1 / 0
def taken(log_probs): return {"loss": log_probs[0].sum(), "step": 1}
"""


def naming(job, function):
    (job.folder / "losses.py").write_text(LOSSES)
    return f"method.name=custom method.loss={job.folder}/losses.py:{function}"


def worst_samples(model, rows):
    losses = []
    for row in rows:
        labels = [label for label in row["labels"][1:] if label != -100]
        weights = torch.tensor([2 if label == labels[-1] else 1 for label in labels])
        losses.append(-(reference.label_log_probs(model, row) * weights).mean())
    return torch.log(sum(torch.exp(loss / 2) for loss in losses)), {"worst": max(losses).item()}


def test_a_loss_of_the_whole_batch_gets_every_layout_and_verify(job):
    keys = f"{naming(job, 'worst_samples')} method.arguments.temperature=2 step_scheduler.local_batch_size=2"
    layouts = ["", *(f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))]
    job.check(2, [f"{keys} {layout}" for layout in layouts], method=worst_samples)
    assert verify(load_config(job.yaml, keys.split()), steps=2)


def test_dpo_can_be_written_as_one(tmp_path):
    job = Job.create(tmp_path, rows=random_pairs(7), batch_size=4)
    frozen = reference.load(job.model)
    expected = job.expected(method=lambda model, pairs: (reference.dpo_loss(model, pairs, frozen)[0], {}))
    reference.assert_same_training(job.trace(f"{naming(job, 'dpo')} method.pairs=true"), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("vector", "one number as 'loss'"),
        ("number", "should return a tensor"),
        ("noisy", "two calls gave two results"),
        ("in_place", "cannot be differentiated"),
        ("of_eight", "RuntimeError"),
        ("of_eight dataset.limit=11 dataset.validation_share=0.27", "RuntimeError"),
        ("failing", "ZeroDivisionError"),
        ("taken", "the metric 'step'"),
        ("absent", "cannot import"),
        ("number method.arguments.x=1", "does not take"),
        ("number method.reference=MODEL", "no parameter `reference`"),
    ],
)
def test_a_faulty_function_is_refused_before_the_run_starts(job, function, message):
    with pytest.raises(UserError, match=f"method.loss: .*{message}"):
        job.run(naming(job, function.replace("MODEL", str(job.model))))
    assert not (job.output / "metrics.jsonl").exists()


def test_a_loss_without_a_gradient_is_a_warning_and_changes_nothing(job, caplog):
    assert job.trainer(naming(job, "detached")).compute_gradients(1).grad_norm == 0
    assert "may train nothing" in caplog.text


def test_a_loss_that_starts_at_zero_is_verified_and_a_nan_is_not_logged(job):
    keys = naming(job, "lead")
    assert verify(load_config(job.yaml, keys.split()), steps=2)
    assert job.trainer(keys).compute_gradients(1).metrics == {}


def test_an_edited_file_is_read_again(job):
    keys, losses = naming(job, "f"), []
    for factor in (1, 2):
        (job.folder / "losses.py").write_text(f"def f(log_probs): return -{factor} * log_probs[0].sum()")
        losses.append(job.trainer(keys).compute_gradients(1).loss)
    assert losses[1] == 2 * losses[0]
