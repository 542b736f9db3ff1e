"""What the preference methods share. Their samples are chosen, rejected, chosen, rejected, and so on."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch, Loss


def batch_of_pairs(samples: Sequence[Sample], loss: Loss) -> Batch:
    """For a loss that is a mean over the pairs."""
    return Batch(samples, len(samples) // 2, loss, group_size=2, is_separable=True)


def by_pair(values: Iterable[Tensor]) -> Tensor:
    """[pairs, 2], from one number for each sample."""
    return torch.stack(list(values)).view(-1, 2)


def summed(losses: Tensor, rewards: Tensor, log_probs: Tensor | None = None, **others: Tensor) -> dict[str, Tensor]:
    """The loss, and the metrics under TRL's names."""
    chosen, rejected = rewards.unbind(1)
    terms = {
        "loss": losses,
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
    }
    if log_probs is not None:
        terms |= {"logps/chosen": log_probs[:, 0], "logps/rejected": log_probs[:, 1]}
    return {name: values.sum() for name, values in (terms | others).items()}
