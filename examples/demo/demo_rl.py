"""Reinforcement learning with GRPO: SmolLM2-135M-Instruct learns to give the sum of two digits, and then to stop."""

import itertools
import random
import re

import meshtune

HELD_OUT, STEPS = 21, 16


def right_and_stopped(completions: list[str], answer: list[int], truncated: list[bool]) -> list[bool]:
    """The reward. `answer` is a column of the data."""
    rows = zip(completions, answer, truncated, strict=True)
    return [re.findall(r"\d+", text)[-1:] == [str(total)] and not is_cut for text, total, is_cut in rows]


def main() -> None:
    sums = list(itertools.product(range(1, 10), repeat=2))
    random.Random(0).shuffle(sums)
    rows = [{"prompt": f"What is {a}+{b}? Answer with only the number.", "answer": a + b} for a, b in sums]
    config = {
        "output_dir": "runs/demo_rl",
        "overwrite": True,
        "model": {"pretrained_model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "method": {"name": "grpo", "rewards": [f"{__file__}:right_and_stopped"], "num_generations": 8},
        "generation": {"max_new_tokens": 12},
        "dataset": rows[HELD_OUT:],
        "validation_dataset": rows[:HELD_OUT],
        "evaluation": {"temperature": 1, "num_generations": 8},
        "step_scheduler": {"global_batch_size": 4, "max_steps": STEPS},
        "optimizer": {"lr": 1e-5},
        "lr_scheduler": {"lr_decay_style": "constant"},
        "checkpoint": {"enabled": False},
    }
    result = meshtune.train(config)
    before, after = (line["val_reward"] for line in result.metrics if "val_reward" in line)
    print(f"\nReward on {HELD_OUT} held-out sums, 8 samples each: {before:.2f} before, {after:.2f} after.")
    print(f"{result.output_dir / 'report.html'} shows the first and the last rollouts.")


if __name__ == "__main__":
    main()
