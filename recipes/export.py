"""`meshtune export`: a run's model as a Hugging Face folder or as GGUF, in one process, and its way to the hub."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from meshtune.components.checkpoint import export
from meshtune.components.checkpoint.assets import Assets, tokenizes_alike
from meshtune.components.checkpoint.llama_cpp import LlamaCpp
from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.checkpoint.model_card import rename_in_model_card
from meshtune.components.checkpoint.state import weight_key
from meshtune.components.checkpoint.storage import Pieces, Reader
from meshtune.components.checkpoint.upload import HubRepository
from meshtune.components.config.schema import ModelConfig, PeftConfig
from meshtune.components.engine.starting_weights import frozen_weights
from meshtune.components.errors import UserError, explaining_os_errors
from meshtune.components.model import lora
from meshtune.components.model.build import build_empty
from meshtune.components.model.hub import ADAPTER_CONFIG
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import layer_of, stored_tensors
from meshtune.components.model.weights import by_layer, fingerprint, initial_weights, source_keys
from meshtune.components.run.folder import RunFolder, model_facts, usable_path
from meshtune.recipes.export_gguf import write_gguf
from meshtune.recipes.finished_run import TrainedModel, started_from

logger = logging.getLogger(__name__)

_NOTHING_TO_MERGE = "--merge: {} has no LoRA adapter. Leave the option out."


class Options(NamedTuple):
    format: str = "hf"
    merge: bool = False
    dtype: str | None = None
    quantize: str | None = None
    llama_cpp: Path | None = None
    push_to_hub: str | None = None
    public: bool = False
    base_model: str | None = None
    trust_remote_code: bool = False


def export_model(path: Path, output: Path | None, options: Options) -> None:
    """Without `output`, the export is kept only until it is on the hub."""
    with explaining_os_errors(), ExitStack() as held:
        is_kept = output is not None
        output = _new_folder(output or Path(held.enter_context(TemporaryDirectory()), "model"))
        trained, tools = TrainedModel.open(path), None
        if options.format == "gguf":
            if trained.config.method.name == "reward":
                raise UserError(f"--format gguf: {path} is a reward model, whose head llama.cpp would leave out.")
            if trained.config.model.processor is not None:
                raise UserError(
                    f"--format gguf: {path} has a vision tower, which the file would lack. Use --format hf."
                )
            dtype = options.dtype or "float16"
            options, tools = options._replace(dtype=dtype), LlamaCpp(options.llama_cpp, dtype, options.quantize)
        repository = HubRepository(options.push_to_hub, options.public) if options.push_to_hub else None

        if tools:
            name = repository.name.rpartition("/")[2] if repository else output.name
            output.parent.mkdir(parents=True, exist_ok=True)
            scratch = Path(held.enter_context(TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent)))
            write_gguf(trained, _as_one_model(trained, scratch, options), output, name, tools)
        elif trained.has_checkpoint:
            _write_from_checkpoint(trained, output, options)
        else:
            _write_from_folder(trained, cast(Path, trained.folder), output, options)
        step = model_facts(output)["step"]
        if is_kept:
            logger.info("Step %d is in %s.", step, output)
        if repository:
            _push(output, step, repository)


@contextmanager
def as_folder(trained: TrainedModel, base_model: str | None, trust_remote_code: bool) -> Iterator[Path]:
    """Stock files in the form of `final/`. A checkpoint is exported for as long as they are needed."""
    if trained.folder:
        yield trained.folder
        return
    with TemporaryDirectory(prefix="meshtune-") as scratch:
        folder, config = Path(scratch, "model"), trained.config
        merge = config.peft is not None and (config.method.name == "reward" or not trained.manifest.base_model)
        write_model(*trained.checkpoint, folder, trust_remote_code, merge, base_model=base_model)
        yield folder


def _new_folder(output: Path) -> Path:
    output = usable_path(output, "--output")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output: {output} exists already. Name a new folder.")
    parent = next(parent for parent in output.resolve().parents if parent.exists())
    try:
        TemporaryDirectory(dir=parent).cleanup()
    except OSError as error:
        raise UserError(f"--output: cannot write to {parent}: {error.strerror}. Name another folder.") from None
    return output.resolve()


def _as_one_model(trained: TrainedModel, scratch: Path, options: Options) -> ModelSource:
    """From `final/` where there is one, so that these are the weights which `generate` answers with."""
    folder, options = scratch / "model", options._replace(merge=trained.config.peft is not None)
    if trained.folder and not options.merge:
        folder = trained.folder
    elif trained.folder and (trained.manifest.base_model or not trained.has_checkpoint):
        _write_from_folder(trained, trained.folder, folder, options)
    else:
        _write_from_checkpoint(trained, folder, options)
    return trained.source(folder, None, options.trust_remote_code)


def _write_from_checkpoint(trained: TrainedModel, output: Path, options: Options) -> None:
    folder, manifest = trained.checkpoint
    write_model(folder, manifest, output, options.trust_remote_code, options.merge, options.dtype, options.base_model)


def _write_from_folder(trained: TrainedModel, folder: Path, output: Path, options: Options) -> None:
    is_adapter, dtype = (folder / ADAPTER_CONFIG).is_file(), getattr(torch, options.dtype) if options.dtype else None
    if options.merge and not trained.config.peft:
        raise UserError(_NOTHING_TO_MERGE.format(folder))
    if is_adapter and not options.merge:
        export.copy_adapter(folder, output, dtype, options.base_model, trained.manifest, trained.metrics)
        return
    source = trained.source(folder, options.base_model, options.trust_remote_code)
    if is_adapter and trained.manifest.model_fingerprint and not trained.manifest.adapter:
        own = {"tokenizer": str(folder) if source.tokenizer else None, "trust_remote_code": options.trust_remote_code}
        _base_model(trained.base_section(options.base_model).model_copy(update=own), trained.manifest)
    source = source.as_reward_model(source.dtype) if trained.config.method.name == "reward" else source
    model, dtype = build_empty(source), dtype or source.dtype

    def layers() -> export.Layers:
        left = {name for name, _ in stored_tensors(model)}  # A file may hold a tied weight twice.
        for _, layer in groupby(initial_weights(source, seed=0), lambda weight: layer_of(weight[0])):
            found = {name: tensor for name, tensor in layer if name in left}
            left -= found.keys()
            yield export.as_stored(model, found, dtype)

    manifest = replace(trained.manifest, source_keys=source_keys(source))
    export.write(output, layers(), Assets(source, model), dtype, None, manifest, trained.metrics)


def _push(folder: Path, step: int, repository: HubRepository) -> None:
    if (folder / ADAPTER_CONFIG).is_file():
        base = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        if not base or Path(base).is_absolute():
            logger.warning("This adapter's base model is not on the hub, so others cannot load it. --merge mends that.")
    rename_in_model_card(folder, repository.name)
    logger.info("Step %d is at %s.", step, repository.upload(folder, step))


def write_model(
    folder: Path,
    manifest: Manifest,
    output: Path,
    trust_remote_code: bool,
    merge: bool,
    dtype_name: str | None = None,
    base_model: str | None = None,
) -> None:
    """From the checkpoint in `folder`. What that lacks comes from the model that the run started from."""
    peft = PeftConfig.model_validate(manifest.config["peft"]) if manifest.config["peft"] else None
    if manifest.adapter_settings is not None:
        peft = lora.StoredLora(**manifest.config["peft"], others=manifest.adapter_settings)
    if merge and peft is None:
        raise UserError(_NOTHING_TO_MERGE.format(folder))

    keys = {"trust_remote_code": trust_remote_code, "processor": manifest.config["model"].get("processor")}
    saved = ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(folder / "model"), **keys))
    if (manifest.config.get("method") or {}).get("name") == "reward":
        saved = saved.as_reward_model(saved.dtype)
    dtype = getattr(torch, dtype_name) if dtype_name else saved.dtype
    model = build_empty(saved, peft)
    reader = Reader(folder)
    stored = reader.described()
    is_adapter = peft is not None and not merge
    names = [name for name, tensor in stored_tensors(model) if not is_adapter or tensor.requires_grad]

    adapter = manifest.adapter
    if adapter and base_model and Path(base_model, ADAPTER_CONFIG).is_file():  # It is the adapter that has moved.
        adapter = base_model
    elif base_model:
        manifest = replace(manifest, base_model=base_model)
    section = started_from(replace(manifest, adapter=adapter)) | {"trust_remote_code": trust_remote_code}

    frozen: dict[str, Tensor] = {}
    initial: Iterator[tuple[str, Tensor]] = iter(())
    if unsaved := [name for name in names if weight_key(name) not in stored]:
        source = _with_the_frozen_weights(saved, section, manifest)
        initial = frozen_weights(model, unsaved, source, peft, manifest.config["seed"])

    def read(layer: Iterable[str]) -> dict[str, Tensor]:
        found = {
            name: torch.empty_like(stored[weight_key(name)], device="cpu")
            for name in layer
            if weight_key(name) in stored
        }
        reader.load({weight_key(name): Pieces.whole(tensor) for name, tensor in found.items()})
        while any(name not in found and name not in frozen for name in layer):
            frozen.update([next(initial)])
        found |= {name: frozen.pop(name) for name in layer if name not in found}
        return export.as_stored(model, lora.merged(model, found) if merge else found, dtype)

    if manifest.commits is None and not isinstance(section["config"], dict):
        assets, renamed = _from_the_source(saved, model, ModelConfig.model_validate(section))
        manifest = replace(manifest, source_keys=renamed)
    else:
        assets = Assets(saved, model)
    layers, metrics = map(read, by_layer(names).values()), RunFolder(folder).metrics.read_bytes()
    export.write(output.resolve(), layers, assets, dtype, None if merge else peft, manifest, metrics)


def _with_the_frozen_weights(saved: ModelSource, section: dict[str, Any], manifest: Manifest) -> ModelSource:
    """The model that the run started from, with the tokenizer, the rows and the head of its checkpoint's."""
    tokenizer = saved.weights if saved.tokenizer else None
    source = _base_model(ModelConfig.model_validate(section | {"tokenizer": tokenizer}), manifest)
    source = replace(source.resized(saved.vocab_size), nf4=manifest.nf4)
    if manifest.new_rows:  # That tokenizer has the new tokens already, so it does not tell which they are.
        source = replace(source, new_rows=range(*manifest.new_rows))
    return source.as_reward_model(saved.dtype) if saved.has_scalar_head else source


def _from_the_source(saved: ModelSource, model: PreTrainedModel, section: ModelConfig) -> tuple[Assets, dict[str, str]]:
    """For a checkpoint of the first release, whose `model/` has only what `save_pretrained` wrote."""
    with suppress(UserError):
        source = ModelSource.open(section)
        theirs, ours = source.tokenizer, saved.tokenizer
        has_same_tokenizer = theirs is ours if theirs is None or ours is None else tokenizes_alike(theirs, ours)
        if type(source.config) is type(saved.config) and has_same_tokenizer:
            keys = {}
            with suppress(UserError):  # Without a commit, weights that have left the cache are not downloaded for this.
                keys = source_keys(replace(source, home=source.home and replace(source.home, commit=None)))
            source = replace(source, config=saved.config, weights=saved.weights)
            return Assets(source, model, getattr(ours, "chat_template", None)), keys
    logger.warning(
        "This checkpoint is from a release that did not keep the source's files, and the source is gone or changed. "
        "The export has no processor files, and transformers 4 may misread it. --base-model names the source."
    )
    return Assets(saved, model), {}


def _base_model(section: ModelConfig, manifest: Manifest) -> ModelSource:
    hint = "The run has not saved its frozen weights; --base-model names the model that has them."
    try:
        source = ModelSource.open(section, manifest.commits if manifest.adapter else None)
    except UserError as error:
        raise UserError(f"{error} {hint}") from None
    if fingerprint(source) != manifest.model_fingerprint:
        name = f"'{source.name}'" + (f" with {source.adapter}" if source.adapter else "")
        raise UserError(f"{name} is not the model that this run started from. {hint}")
    return source
