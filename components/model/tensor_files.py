"""A file of weights, from safetensors or from `torch.save`."""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshtune.components.errors import UserError, first_line

_FULL_FLOATS = {"F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"}


def read_tensors(file: Path, keys: Sequence[str] | None = None) -> dict[str, Tensor]:
    """By default all. They are views of the file, and take no memory until they are read."""
    with _reading(file):
        if file.suffix == ".bin":
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            return {key: stored[key] for key in keys or stored if isinstance(stored[key], Tensor)}
        with safe_open(file, "pt") as tensors:
            return {key: tensors.get_tensor(key) for key in keys or tensors.keys()}


def stored_dtypes(file: Path) -> dict[str, str | None]:
    """Each key, with its dtype unless that is a float of 16 bits or more."""
    if file.suffix == ".bin":
        dtypes = {key: str(tensor.dtype) for key, tensor in read_tensors(file).items()}
    else:
        with _reading(file), safe_open(file, "pt") as tensors:
            dtypes = {key: tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
    return {key: None if dtype in _FULL_FLOATS else dtype for key, dtype in dtypes.items()}


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError) as error:
        raise UserError(f"model: {file} is damaged ({first_line(error)}). Download or copy it again.") from None
    except OSError as error:
        raise UserError(f"model: cannot read {file} ({first_line(error)}). Download or copy it again.") from None
