"""What a run sends to a vLLM server, and the sampler that sends it."""

import json
import logging
import shlex
import zlib
from functools import partial
from pathlib import Path

import torch

from meshtune.components.checkpoint import export
from meshtune.components.config.schema import Config, PeftConfig
from meshtune.components.config.vllm import VllmConfig
from meshtune.components.engine.engine import Engine
from meshtune.components.errors import UserError
from meshtune.components.generation.vllm import VllmSampler, Weights
from meshtune.components.generation.vllm_server import Needs, VllmServer, lora_slot
from meshtune.components.model import lora
from meshtune.components.model.build import build_empty
from meshtune.components.model.settings import without_randomness
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import tied_names
from meshtune.components.model.token_rows import are_token_rows
from meshtune.components.model.weights import source_keys
from meshtune.components.parallel.sharder import Layers
from meshtune.components.run.folder import usable_path

logger = logging.getLogger(__name__)

# vLLM accepts adapters on some other modules and then ignores them, so only these are trusted to it.
_PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "down", "gate_up")}
_COLDEST, _HOTTEST = 0.01, 2  # Below this range vLLM raises the temperature, and above it refuses.


def vllm_sampler(config: Config, vllm: VllmConfig, source: ModelSource, engine: Engine, context: int) -> VllmSampler:
    """For prompts that take up to `context` tokens with their replies."""
    for key, section in (("generation", config.generation), ("evaluation", config.evaluation)):
        if section and section.temperature and not _COLDEST <= section.temperature <= _HOTTEST:
            raise UserError(f"{key}.temperature: vLLM samples from {_COLDEST} to {_HOTTEST}. Choose one there.")
    if source.vocab_size > source.stored_rows:
        raise UserError(
            "generation.vllm: new tokens have made the model larger than the one that the server has loaded. Add them "
            "in an earlier run, and start both from its model (for LoRA, `meshtune export --merge`). Or set "
            "generation.vllm=null."
        )
    sharder, peft = engine.sharder, config.peft
    stock, keys = build_empty(source), source_keys(source)
    if peft and any(name in map(lora.stock_name, sharder.everything) for name in tied_names(stock)):
        raise UserError(
            "peft: training the embedding or the head unties them, and vLLM would keep them tied. "
            "Take them out of target_modules and modules_to_save, or set generation.vllm=null."
        )

    if source.stored_as:
        raise UserError(
            f"generation.vllm: a server of '{source.name}' expects quantized weights, and the run has plain ones. "
            "Name the unquantized model, or set generation.vllm=null."
        )

    adapter = None
    layers = partial(export.gathered_layers, sharder, sharder.everything, sharder.dtype)
    if peft and (reason := _why_merged(peft, vllm, engine.trainable_names)):
        logger.info("vLLM gets full weights with the adapter merged in, because %s.", reason)
        layers = partial(export.merged_layers, sharder, source, peft, sharder.dtype)
    elif peft:
        adapter, layers = _adapter(engine, peft), partial(_base_layers, engine)
    model = Weights(layers, partial(export.write_weights, model=stock, dtype=sharder.dtype, keys=keys))

    needs = Needs(_model_arguments(config, source), context, peft.dim if peft and adapter else None)
    key = "generation.vllm.weights_dir" if vllm.weights_dir else "output_dir"
    # Runs may share a weights_dir, but never a server.
    folder = usable_path(vllm.weights_dir or config.output_dir, key) / f".vllm-{zlib.crc32(vllm.url.encode()):08x}"
    return VllmSampler(VllmServer(vllm, needs), engine, folder.resolve(), model, adapter)


def _why_merged(peft: PeftConfig, vllm: VllmConfig, trained: list[str]) -> str | None:
    if vllm.merge_adapter:
        return "generation.vllm.merge_adapter is set"
    if peft.use_dora:
        return "it has no DoRA"
    if any(map(are_token_rows, trained)):
        return "it cannot load the rows of single tokens"
    if not all(map(lora.is_adapter_weight, trained)):
        return "it cannot load peft.modules_to_save"
    if lora_slot(peft.dim) is None:
        return f"it has no adapters of rank {peft.dim}"
    for path in dict.fromkeys(name.partition(".lora_")[0] for name in trained):
        if "expert" in path or path.rpartition(".")[2] not in _PROJECTIONS:
            return f"it might ignore the adapter on {path}"
    return None


def _base_layers(engine: Engine) -> Layers:
    sharder = engine.sharder
    names = [name for name in sharder.everything if not lora.is_adapter_weight(name)]
    for layer in export.gathered_layers(sharder, names, sharder.dtype):
        yield {lora.stock_name(name): tensor for name, tensor in layer.items()}


def _adapter(engine: Engine, peft: PeftConfig) -> Weights:
    sharder = engine.sharder

    def write(folder: Path, layers: Layers) -> None:
        export.write_adapter_weights(folder, layers, sharder.model.model)
        lora.save_adapter_config(sharder.model.model, peft, None, None, folder)

    return Weights(partial(export.gathered_layers, sharder, engine.trainable_names, torch.float32), write)


def _model_arguments(config: Config, source: ModelSource) -> str:
    arguments = [source.base_model or "MODEL"]
    if config.model.revision:
        arguments += ["--revision", config.model.revision]
    if config.model.trust_remote_code:
        arguments += ["--trust-remote-code"]
    if overrides := without_randomness(config.model.overrides):
        arguments += ["--hf-overrides", json.dumps(overrides)]
    return shlex.join(arguments)
