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
from tests.tokenizers import plain_tokenizer
from tests.unit_tests.methods.helpers import TEXT_PAIRS, assert_trl_agrees, text_job, trl_arguments


@pytest.mark.parametrize("name", ["simpo", "orpo"])
def test_verify_passes_it_under_lora(tmp_path, name):
    job = Job.create(tmp_path, rows=random_pairs(8), batch_size=5)
    assert verify(load_config(job.yaml, [f"method.name={name}", "peft.dim=4"]), steps=2)


def test_trls_simpo_without_its_cross_entropy_trains_the_same_model(tmp_path):
    cpo, datasets = pytest.importorskip("trl.experimental.cpo"), pytest.importorskip("datasets")
    job, rows = text_job(tmp_path, TEXT_PAIRS), datasets.Dataset.from_list(TEXT_PAIRS)
    arguments = cpo.CPOConfig(**trl_arguments(job), loss_type="simpo", cpo_alpha=0, beta=2, remove_unused_columns=False)
    theirs = cpo.CPOTrainer(
        str(job.model), arguments, train_dataset=rows, processing_class=plain_tokenizer(adds_bos=True)
    )
    assert_trl_agrees(job, "method.name=simpo", theirs, ("rewards/chosen", "rewards/margins"))


@pytest.mark.parametrize("values", [(0.0, -1.0), (-1.0, 0.0), (0.0, 0.0)])
def test_orpo_stays_finite_where_a_probability_rounds_to_one(values):
    """As TRL's once did not (trl#1473)."""
    pair = [Sample(np.array([1, token]), np.array([-100, token])) for token in (2, 3)]
    scores = [torch.tensor([value], dtype=torch.float64, requires_grad=True) for value in values]
    loss = Orpo(OrpoConfig(), None, None, 2)(pair).loss(pair, scores)["loss"]
    slopes = torch.cat(torch.autograd.grad(loss, scores))
    assert 0 < loss < 5 and -2 < slopes[0] < 0 <= slopes[1] < 2


def test_a_pair_that_truncation_leaves_without_a_reply_is_dropped_and_counted(tmp_path, caplog):
    """Its mean log-probability would be NaN (trl#6548)."""
    pairs = random_pairs(3)
    late = {"input_ids": list(range(40)), "labels": [-100] * 38 + [38, 39]}
    job = Job.create(tmp_path, rows=[*pairs, {"chosen": late, "rejected": late | {"labels": [-100] * 39 + [39]}}])
    (loss,) = job.trace("method.name=simpo dataset.max_length=30").losses
    assert loss == pytest.approx(
        reference.simpo_or_orpo_loss(reference.load(job.model), pairs, "simpo")[0].item(), rel=1e-5
    )
    assert "1 of 4 rows are dropped" in caplog.text
