"""The Python that opens a model card: it loads the folder with stock code, and asks the model as training did."""

from pathlib import Path
from typing import Any

from transformers.utils import CHAT_TEMPLATE_FILE

from meshtune.components.checkpoint.assets import TOKENIZER_CONFIG, tokenizer_settings
from meshtune.components.data.formats.columns import ColumnTemplate, Record
from meshtune.components.data.tokenizing.encoder import NEW_TOKENS
from meshtune.components.model.settings import without_randomness

_QUESTION, _REPLY = "Hello!", "Hi, how can I help?"
_IMAGE_PART = '{"type": "image", "path": "image.png"}, '


def python_snippet(folder: Path, name: str, config: dict[str, Any], is_adapter: bool, is_reward: bool) -> str:
    """For the files in `folder`, which will be found as `name`. All of the user's text goes through `repr`."""
    auto = f"Auto{'Peft' * is_adapter}ModelFor{'SequenceClassification' if is_reward else 'CausalLM'}"
    if has_tower := config["model"].get("processor") is not None and not is_reward:
        auto = "AutoModelForImageTextToText"  # It loads an adapter too. peft has no such class of its own.
    reader = "processor" if has_tower else "tokenizer"
    trust = ", trust_remote_code=True" * bool(config["model"].get("trust_remote_code"))
    # An adapter's folder has no say in its base model's head, or in where that stops.
    imports, labels = [] if auto.startswith("AutoPeft") else [auto], ", num_labels=1" * (is_adapter and is_reward)
    lines, in_4_bits = [f"name = {name!r}"], ""
    if is_adapter and (nf4 := config.get("quantization")) and nf4["load_in_4bit"]:
        keys = {key: value for key, value in nf4.items() if key.startswith(("load", "bnb"))}
        keys |= {"llm_int8_skip_modules": ["lm_head", *skipped]} if (skipped := nf4["llm_int8_skip_modules"]) else {}
        imports.append("BitsAndBytesConfig")
        lines.append(f"nf4 = BitsAndBytesConfig({', '.join(f'{key}={value!r}' for key, value in keys.items())})")
        in_4_bits = ", quantization_config=nf4"
    lines.append(f"model = {auto}.from_pretrained(name{labels}{trust}{in_4_bits})")
    if is_adapter and without_randomness(config["model"].get("overrides") or {}):
        lines.insert(1, "# This loads the base model without model.overrides. `meshtune export --merge` keeps them.")
    if is_adapter and not is_reward:
        imports.append("GenerationConfig")
        lines.append("model.generation_config = GenerationConfig.from_pretrained(name)")

    if has_tokenizer := (folder / TOKENIZER_CONFIG).exists() or (folder / "tokenizer.json").exists():
        imports.append(f"Auto{reader.capitalize()}")
        dataset = config["dataset"][0] if isinstance(config["dataset"], list) else config["dataset"]
        lines += [f"{reader} = {imports[-1]}.from_pretrained(name{trust})", ""]
        lines += _inputs(folder, dataset, is_reward, reader)
    else:
        lines += ["", 'inputs = {"input_ids": torch.tensor([[3, 4, 5]])}  # This model has no tokenizer.']
    if is_reward:
        lines.append("print(model(**inputs).logits.item())")
    else:
        lines.append('reply = model.generate(**inputs, max_new_tokens=64)[0, inputs["input_ids"].shape[1] :]')
        lines.append(_printing(folder, reader) if has_tokenizer else "print(reply)")

    head = ["import torch"] * (not has_tokenizer) + [f"from peft import {auto}"] * (auto not in imports)
    head += [f"from transformers import {', '.join(sorted(imports))}"] * bool(imports)
    return "\n".join([*head, "", *lines, ""])


def _inputs(folder: Path, dataset: dict[str, Any], is_reward: bool, reader: str) -> list[str]:
    has_tower = reader == "processor"
    system, prompt = (ColumnTemplate(dataset.get(key) or "", f"dataset.{key}") for key in ("system", "prompt"))
    turns = {
        "system": "" if system.columns else system.fill(Record({})),
        "user": prompt.fill(Record(dict.fromkeys(prompt.columns, _QUESTION))) or _QUESTION,
        "assistant": _REPLY * is_reward,
    }
    is_text = dataset.get("text") is not None or dataset.get("format") in ("text", "megatron")
    if is_text or dataset.get("chat_template") == "none" or not _has_chat_template(folder):
        text = "\n\n".join(filter(None, (turns["system"], turns["user"]))) + turns["assistant"]
        end = " + tokenizer.eos_token" * is_reward  # A sample's score is that of its last token.
        return [f'inputs = {reader}({"text=" * has_tower}{text!r}{end}, return_tensors="pt")']
    contents = {role: repr(text) for role, text in turns.items() if text}
    if has_tower:
        parts = {role: f'{{"type": "text", "text": {text}}}' for role, text in contents.items()}
        contents = {role: f"[{_IMAGE_PART * (role == 'user')}{part}]" for role, part in parts.items()}
    lines = ["chat = [", *(f'    {{"role": "{role}", "content": {text}}},' for role, text in contents.items()), "]"]
    arguments = ["chat", *["add_generation_prompt=True"] * (not is_reward), *["tokenize=True"] * has_tower]
    arguments.append('return_dict=True, return_tensors="pt"')
    if options := dataset.get("chat_template_kwargs"):
        lines.append(f"options = {options!r}")
        arguments.append("**options")
    return [*lines, f"inputs = {reader}.apply_chat_template({', '.join(arguments)})"]


def _printing(folder: Path, reader: str) -> str:
    if tokenizer_settings(folder).get(NEW_TOKENS):
        return f"print({reader}.decode(reply))  # skip_special_tokens would drop this model's new tokens."
    return f"print({reader}.decode(reply, skip_special_tokens=True))"


def _has_chat_template(folder: Path) -> bool:
    return bool(tokenizer_settings(folder).get("chat_template")) or (folder / CHAT_TEMPLATE_FILE).exists()
