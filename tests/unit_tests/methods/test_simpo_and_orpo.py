import numpy as np
import pytest
import torch

from meshtune import load_config
from meshtune.components.config.method import OrpoConfig
from meshtune.components.data.sample import Sample
from meshtune.components.methods.orpo import Orpo
from meshtune.recipes.verify import verify
from tests import reference
from tests.harness import Job
from tests.tiny_models import random_pairs


def papers_loss(name, model, pairs):
    rows = []
    for pair in pairs:
        good, bad = (reference.label_log_probs(model, pair[side]).mean() for side in ("chosen", "rejected"))
        beta = {"simpo": 2, "orpo": 0.1}[name]
        row = {"rewards/chosen": beta * good, "rewards/rejected": beta * bad, "rewards/margins": beta * (good - bad)}
        row |= {"rewards/accuracies": (good > bad).double(), "logps/chosen": good, "logps/rejected": bad}
        if name == "simpo":
            row["loss"] = -torch.sigmoid(beta * good - beta * bad - 0.5).log()
        else:
            ratio = (good.exp() / (1 - good.exp())) / (bad.exp() / (1 - bad.exp()))
            row |= {"nll_loss": -good, "log_odds_chosen": ratio.log(), "log_odds_ratio": ratio.log().sigmoid().log()}
            row["loss"] = row["nll_loss"] - beta * row["log_odds_ratio"]
        rows.append(row)
    means = {key: sum(row[key] for row in rows) / len(rows) for key in rows[0]}
    return means.pop("loss"), {key: value.item() for key, value in means.items()}


@pytest.mark.parametrize("name", ["simpo", "orpo"])
def test_it_is_the_papers_loss_on_every_layout(tmp_path, name):
    job = Job.create(tmp_path, rows=random_pairs(8), batch_size=5)
    sizes = [f"method.name={name} step_scheduler.{key}" for key in ("local_batch_size=2", "token_budget=7")]
    layouts = ["", "distributed.strategy=megatron_fsdp", *(f"distributed.{axis}_size=2" for axis in ("tp", "cp", "pp"))]

    def method(model, pairs):
        return papers_loss(name, model, pairs)

    # Each layout has one size with SimPO, and the other with ORPO.
    cases = [f"{layout} {sizes[(index + (name == 'orpo')) % 2]}" for index, layout in enumerate(layouts)]
    job.check(2, cases, method=method)
    for size in sizes:
        reference.assert_same_training(job.trace(size), job.expected(method=method))
    assert verify(load_config(job.yaml, [f"method.name={name}", "peft.dim=4"]), steps=2)


@pytest.mark.parametrize("values", [(0.0, -1.0), (-1.0, 0.0), (0.0, 0.0)])
def test_orpo_stays_finite_where_a_probability_rounds_to_one(values):
    """As TRL's once did not (trl#1473)."""
    pair = [Sample(np.array([1, token]), np.array([-100, token])) for token in (2, 3)]
    scores = [torch.tensor([value], dtype=torch.float64, requires_grad=True) for value in values]
    loss = Orpo(OrpoConfig(), None)(pair).loss(pair, scores)["loss"]
    slopes = torch.cat(torch.autograd.grad(loss, scores))
    assert 0 < loss < 5 and -2 < slopes[0] < 0 <= slopes[1] < 2


def test_a_pair_that_truncation_leaves_without_a_reply_is_dropped_and_counted(tmp_path, caplog):
    """Its mean log-probability would be NaN (trl#6548)."""
    pairs = random_pairs(3)
    late = {"input_ids": list(range(40)), "labels": [-100] * 38 + [38, 39]}
    job = Job.create(tmp_path, rows=[*pairs, {"chosen": late, "rejected": late | {"labels": [-100] * 39 + [39]}}])
    (loss,) = job.trace("method.name=simpo dataset.max_length=30").losses
    assert loss == pytest.approx(papers_loss("simpo", reference.load(job.model), pairs)[0].item(), rel=1e-5)
    assert "1 of 4 rows are dropped" in caplog.text
