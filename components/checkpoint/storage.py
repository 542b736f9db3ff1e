"""Sharded tensors to and from disk with torch.distributed.checkpoint, always in the stock model's shapes."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from meshtune.components.errors import UserError, root_cause
from meshtune.components.run.folder import TENSOR_INDEX


class Pieces(NamedTuple):
    """The parts of one tensor that a rank saves or loads, by their offsets in the whole."""

    shape: torch.Size
    parts: dict[torch.Size, Tensor]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Pieces":
        return cls(tensor.shape, {torch.Size([0] * tensor.ndim): tensor})


def save(folder: Path, tensors: Mapping[str, Pieces], group: dist.ProcessGroup | None) -> None:
    """Each rank writes the file `__RANK_0.distcp`. Raises the first rank's error on all of them."""
    with _plain_errors():
        dcp.save(
            {},
            storage_writer=_Writer(folder),
            planner=_SavePlanner(tensors),
            process_group=group,
            no_dist=group is None,
        )


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        # The tensors are on the host already. Copying ahead would open a CUDA context on GPU 0 from this thread.
        super().__init__(folder, per_thread_copy_ahead=0)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # `torch.save` buries the system's error under its own, and only the top one reaches the other ranks.
            raise OSError(root_cause(error)) from None


class Reader(dcp.FileSystemReader):
    """Needs no other rank, and runs no code from the checkpoint."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder = folder

    @cached_property
    def _metadata(self) -> dcp.Metadata:
        with (self._folder / TENSOR_INDEX).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        if any(Path(entry.relative_path).name != entry.relative_path for entry in metadata.storage_data.values()):
            raise UserError(f"{self._folder} points at files outside itself, so it is not a meshtune checkpoint.")
        return metadata

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._metadata

    def described(self) -> dict[str, Tensor]:
        """Every stored tensor's shape and dtype, as a meta tensor."""
        return {
            key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for key, entry in self._metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }

    def load(self, tensors: Mapping[str, Pieces]) -> None:
        stored = self.described()
        for key, pieces in tensors.items():
            if key not in stored or stored[key].shape != pieces.shape:
                raise UserError(f"{self._folder} has no {key} of shape {list(pieces.shape)}, so it is another model's.")
        with _plain_errors():
            dcp.load({}, storage_reader=self, planner=_LoadPlanner(tensors), no_dist=True)


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's metadata is a pickle, and a pickle can call any function that it names. These are all that it needs."""

    _ALLOWED: ClassVar[dict[str, set[str]]] = {
        "torch.distributed.checkpoint.metadata": {
            *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
            *("TensorStorageMetadata", "ChunkStorageMetadata"),
        },
        "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
        "torch.serialization": {"_get_layout"},
        "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
        "pathlib": {"PosixPath"},
        "pathlib._local": {"PosixPath"},
    }

    def find_class(self, module: str, name: str) -> Any:
        if name not in self._ALLOWED.get(module, ()):
            raise UserError(f"The checkpoint's .metadata asks to run {module}.{name}, which no checkpoint needs.")
        return super().find_class(module.removesuffix("._local"), name)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from None


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = tensors

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, (shape, parts) in self._tensors.items():
            for offsets, part in parts.items():
                chunk = dcp.ChunkStorageMetadata(offsets, part.shape)
                data = TensorWriteData(chunk, TensorProperties(part.dtype), shape)
                items.append(dcp.WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._tensors[write_item.index.fqn].parts[write_item.index.offset]  # type: ignore[index]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = tensors

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, (_, parts) in self._tensors.items():
            stored: Any = self.metadata.state_dict_metadata[key]
            chunks = [dcp.ChunkStorageMetadata(offsets, part.shape) for offsets, part in parts.items()]
            items += create_read_items_for_chunk_list(key, stored, chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._tensors[index.fqn].parts[index.offset]  # type: ignore[index]
