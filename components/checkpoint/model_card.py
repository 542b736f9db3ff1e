"""How an exported model was made: `README.md` for people, and `training.json` for programs."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from meshtune.components.checkpoint.card_snippet import python_snippet
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.run.folder import TRAINING_FACTS
from meshtune.components.run.metrics import latest, method_metrics, parse_metrics

_SETTINGS = ("seed", "precision", "step_scheduler", "optimizer", "lr_scheduler", "clip_grad_norm", "peft")
_METHODS = {
    "sft": "supervised fine-tuning (SFT)",
    "dpo": "direct preference optimization (DPO)",
    "simpo": "simple preference optimization (SimPO)",
    "orpo": "odds ratio preference optimization (ORPO)",
    "kto": "Kahneman-Tversky optimization (KTO)",
    "reward": "a pairwise loss, as a reward model",
    "distill": "distillation from a teacher",
    "grpo": "group relative policy optimization (GRPO)",
    "custom": "a loss of its author's own",
}


def write_model_card(
    folder: Path, manifest: Manifest, metric_lines: bytes, is_adapter: bool, name: str = ".", gguf_commands: str = ""
) -> None:
    """The model's other files are in `folder` by now. `name` is where its readers will find them."""
    metrics = latest(parse_metrics(metric_lines))
    progress = {key: metrics[key] for key in ("step", "epoch", "loss", "val_loss") if key in metrics}
    method = manifest.config.get("method") or {"name": "sft"}  # Runs from before there were others have no such key.
    samples = method["name"] == "grpo" or method.get("on_policy", False)
    model = manifest.config["model"] | {"revision": manifest.base_commit}
    if manifest.adapter:
        model |= {"revision": (manifest.commits or {}).get(manifest.adapter), "base_model": manifest.base_model}
    rounding = {key: value for key in ("fp8", "qat") if (value := manifest.config.get(key)) and value["enabled"]}
    rounding |= {"quantization": manifest.config["quantization"]} if manifest.nf4 else {}
    facts = {
        "Method": method,
        "Base model": model,
        "Data": {key: manifest.config[key] for key in ("dataset", "validation_dataset", "packed_sequence")},
        "Settings": {key: manifest.config[key] for key in (*_SETTINGS, *["generation"] * samples)},
        **({"Rounding": rounding} if rounding else {}),
        "Final metrics": progress | {key: metrics[key] for key in method_metrics(metrics)},
    }
    library = "gguf" if gguf_commands else "peft" if is_adapter else "transformers"
    task = "text-classification" if method["name"] == "reward" else "text-generation"
    header = {"library_name": library, "pipeline_tag": task, "tags": ["meshtune", method["name"]]}
    if manifest.base_model and not Path(manifest.base_model).is_absolute():
        header["base_model"] = manifest.base_model
    title = f"# {'A LoRA adapter' if is_adapter else 'A model'} fine-tuned with meshtune"
    how = f"It was trained with {_METHODS.get(method['name'], method['name'].upper())}."
    if gguf_commands:
        usage = _fenced("bash", f"# In this folder, with llama.cpp or with Ollama:\n{gguf_commands}")
    elif is_adapter and not manifest.base_model:
        usage = "Its base model had random weights. `meshtune export --merge` makes a model of both."
    else:
        usage = _fenced("python", python_snippet(folder, name, manifest.config, is_adapter, method["name"] == "reward"))
    sections = [f"## {heading}\n\n{_fenced('yaml', _as_yaml(contents))}" for heading, contents in facts.items()]
    card = "\n\n".join([f"---\n{yaml.safe_dump(header)}---", title, usage, how, *sections])
    (folder / "README.md").write_text(card + "\n", encoding="utf-8")
    identity: dict[str, Any] = {"step": manifest.step, "attempt": manifest.attempt, "revision": manifest.base_commit}
    if manifest.adapter:  # The run's config then names the adapter, which may be gone when the base is needed.
        identity["base_model"] = manifest.base_model
    if is_adapter:
        identity["overrides"] = manifest.config["model"].get("overrides")
        identity["quantization"] = manifest.nf4 and manifest.nf4.model_dump(mode="json", exclude={"reference_in_4bit"})
    (folder / TRAINING_FACTS).write_text(json.dumps(progress | _without_unset(identity)))


def rename_in_model_card(folder: Path, name: str) -> None:
    """For a folder that moves on, as to the hub."""
    card = folder / "README.md"
    text = re.sub("^name = .*$", lambda _: f"name = {name!r}", card.read_text(encoding="utf-8"), count=1, flags=re.M)
    card.write_text(text, encoding="utf-8")


def _fenced(language: str, text: str) -> str:
    """In a fence longer than any in the user's text, which therefore stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"


def _as_yaml(contents: dict[str, Any]) -> str:
    return yaml.safe_dump(_without_unset(contents), sort_keys=False, allow_unicode=True)


def _without_unset(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _without_unset(value) for key, value in node.items() if value not in (None, {}, [])}
    return [_without_unset(item) for item in node] if isinstance(node, list) else node
