"""The learning rate as a pure function of the step, so that there is no scheduler state to lose."""

import math

from meshtune.components.config.schema import LrSchedulerConfig


def learning_rate(config: LrSchedulerConfig, peak: float, step: int, total_steps: int) -> float:
    """The rate for `step`, counted from 1. The warm-up ends at `peak`, and no step of the run is wasted at 0."""
    start = min(1000, total_steps // 10) if config.lr_warmup_steps == "auto" else config.lr_warmup_steps
    if step <= start and config.init_lr is not None:
        return config.init_lr + (peak - config.init_lr) * (step - 1) / start
    if step <= start:
        return peak * step / start
    if config.lr_decay_style == "constant":
        return peak
    end = config.lr_decay_steps or total_steps
    if config.lr_decay_style == "wsd":
        start = max(start, end - (config.wsd_decay_steps or math.ceil(end / 10)))
    progress = min(1, max(0, step - 1 - start) / max(1, end - start))
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.lr_decay_style == "cosine" else 1 - progress
    return config.min_lr + (peak - config.min_lr) * remaining
