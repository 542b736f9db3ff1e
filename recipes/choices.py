"""What follows from a config and its model. `train`, `plan` and `data` have to agree on it."""

import logging
from dataclasses import replace

import torch

from meshtune.components.config.distributed import ParallelDims
from meshtune.components.config.schema import Config
from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.corpus import Corpus, load_corpus
from meshtune.components.device.backends import has_bf16
from meshtune.components.model.balance import coefficient
from meshtune.components.model.settings import dropout_settings
from meshtune.components.model.source import ModelSource

logger = logging.getLogger(__name__)


def corpus_of(config: Config, source: ModelSource) -> Corpus:
    sections = config.datasets, config.validation_datasets, config.packed_sequence
    return load_corpus(*sections, tokenizer=source.tokenizer, vocab_size=source.vocab_size, seed=config.seed)


def compute_dtype(config: Config, device_type: str) -> torch.dtype:
    use_bf16 = config.precision == "bf16" or (config.precision == "auto" and device_type == "cuda")
    # `plan` may be asked about GPUs on a machine that has none.
    if use_bf16 and device_type == "cuda" and torch.cuda.is_available() and not has_bf16():
        use_bf16 = config.precision == "bf16"
        outcome = "precision=bf16 is emulated, and slower than fp32" if use_bf16 else "the run computes in fp32"
        logger.warning("The %s has no bf16, so %s.", torch.cuda.get_device_name(), outcome)
    return torch.bfloat16 if use_bf16 else torch.float32


def dropouts(config: Config, source: ModelSource) -> list[str]:
    of_adapters = [f"peft.dropout={config.peft.dropout}"] if config.peft and config.peft.dropout else []
    return dropout_settings(source.config) + of_adapters


def splitter_of(config: Config, source: ModelSource, dp_size: int, device_type: str, flat: bool) -> BatchSplitter:
    dims = ParallelDims(dp_size=dp_size, cp_size=config.distributed.cp_size, pp_size=config.distributed.pp_size)
    splitter = BatchSplitter.of(config.step_scheduler, config.packed_sequence.packed_sequence_size, dims, device_type)
    whole_samples = bool(coefficient(source.config))
    return replace(splitter, flat=flat, share_prefixes=not dropouts(config, source), whole_samples=whole_samples)
