import json
import math
from pathlib import Path

import pytest

from meshtune import load_config
from meshtune.components.config.composing import SHIPPED
from tests.tiny_vision import image_rows, save_tiny_vlm
from tests.tokenizers import chat_tokenizer
from tests.unit_tests.config.local import HELLASWAG, PAIRS, SQUAD, save_model, save_splits, train_on

TESTS = Path(__file__).parents[2]
READY = sorted([*SHIPPED.glob("*.yaml"), *TESTS.parent.glob("examples/llm_finetune/*.yaml")])
FAMILIES = ("qwen3", "gemma2", "mixtral")


def local_overrides(path, folder):
    """One step, with a tiny model of the config's family, local data in its format, and at most two ranks."""
    config = load_config(path, ["dataset.path=unused"])
    hub_id = config.model.pretrained_model_name_or_path
    family = next((name for name in FAMILIES if name in hub_id.lower().replace("-", "")), "llama")
    model, has_images = folder / "model", "SmolVLM" in hub_id
    if has_images:
        save_tiny_vlm("idefics3", model)
    else:
        save_model(model, family, chat_tokenizer() if "Instruct" in hub_id or "Qwen" in hub_id else None)
    if has_images:
        data = save_splits(folder / "data", image_rows(folder / "images", 20))
    elif config.dataset.format == "megatron":
        data = TESTS / "unit_tests/data/megatron_files/uint16"
    elif config.method.name == "kto":
        data = save_splits(folder / "data", [row | {"label": index % 2} for index, row in enumerate(SQUAD)])
    elif config.method.name == "grpo":
        data = save_splits(folder / "data", [{"prompt": f"What is {n}+1?", "answer": n + 1} for n in range(8)])
    elif config.method.pairs:
        data = save_splits(folder / "data", PAIRS)
    else:
        data = save_splits(folder / "data", HELLASWAG if config.dataset.format == "hellaswag" else SQUAD)
    overrides = [f"output_dir={folder}/run", f"model.pretrained_model_name_or_path={model}"]
    overrides += [f"method.teacher={model}"] * (config.method.name == "distill")
    for section in ("dataset", "validation_dataset"):
        overrides += [f"{section}.path={data}"] if getattr(config, section) else []
    axes = [axis for axis in ("tp_size", "cp_size", "dp_replicate_size") if getattr(config.distributed, axis) > 1]
    return [*overrides, "step_scheduler.max_steps=1", *(f"distributed.{axis}=2" for axis in axes)], 2 ** len(axes)


@pytest.mark.parametrize("path", READY, ids=lambda path: path.stem)
def test_a_ready_config_trains_for_a_step(path, tmp_path):
    overrides, ranks = local_overrides(path, tmp_path)
    train_on(ranks, path, overrides)

    step, *validation = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    config = load_config(tmp_path / "run/config.yaml")
    samples = config.method.name == "grpo"
    assert step["step"] == 1 and (step["grad_norm"] > 0) == (not samples or step["frac_reward_zero_std"] < 1)
    # Random weights guess among the 384 tokens, or between a pair's replies.
    guesses = {"dpo": 2, "simpo": 1 + math.exp(0.5), "reward": 2, "kto": math.exp(0.5), "distill": 384**0.5}
    guess = guesses.get(config.method.name, 384)
    assert step["entropy" if samples else "loss"] == pytest.approx(math.log(guess), rel=0.3)
    assert len(validation) == bool(config.validation_dataset or config.dataset.validation_share)
    is_lora = path.stem.endswith(("_lora", "_dialect"))
    assert (tmp_path / "run/final/adapter_config.json").exists() == is_lora


@pytest.mark.parametrize("path", READY, ids=lambda path: path.stem)
def test_the_command_in_a_ready_config_names_it_and_fits_its_layout(path):
    words = [line for line in path.read_text().splitlines() if " --config " in line][-1].split()
    assert Path(words[words.index("--config") + 1]).stem == path.stem
    config = load_config(path, [word for word in words if "=" in word])
    ranks = int(words[words.index("--nproc-per-node") + 1]) if "--nproc-per-node" in words else 1
    config.distributed.resolve_dp_size(config.slurm.nodes * config.slurm.ranks_per_node if "slurm" in words else ranks)
