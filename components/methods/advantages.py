"""How much better each rollout is than the others to its prompt."""

import numpy as np
from numpy.typing import NDArray

from meshtune.components.config.method import GrpoConfig


def advantages(rewards: NDArray[np.float64], config: GrpoConfig) -> tuple[NDArray[np.float64], dict[str, float]]:
    """With TRL's metrics. A rollout whose reward is NaN has none: it counts in no baseline, and gets 0."""
    groups = np.ma.masked_invalid(rewards.reshape(-1, config.num_generations))
    found, counts = groups - groups.mean(1, keepdims=True), groups.count(1, keepdims=True)
    if config.baseline == "leave_one_out":
        found = found * counts / np.maximum(counts - 1, 1)
    spread = groups.std(ddof=1) if groups.count() > 1 else 0.0
    if config.scale_rewards != "none":
        found = found / (1e-4 + (spread if config.scale_rewards == "batch" else groups.std(1, ddof=1, keepdims=True)))
    # Exactly 0, which a rounded mean would not give, so that such a group needs no backward pass.
    is_flat = np.ma.filled(groups.max(1) == groups.min(1), True)
    metrics = {"reward_std": float(spread), "frac_reward_zero_std": float(is_flat.mean())}
    return np.where(is_flat[:, None], 0.0, np.ma.filled(found, 0.0)).flatten(), metrics
