"""Prepared samples on disk: an Arrow file that is memory-mapped, and a summary of how it came about."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from meshtune.components.checksums import size_and_checksum
from meshtune.components.data.sample import Image, Sample

_INDEX = {"origin": pa.string(), "row": pa.int64(), "length": pa.int32(), "labelled": pa.int32(), "digest": pa.uint64()}
_INDEX |= {"rating": pa.float64(), "last": pa.int32(), "largest": pa.int32(), "kept": pa.large_string()}
_INDEX |= {"images": pa.large_string()}
_TOKENS = {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32())}
_TOKENS_PER_BATCH = 1 << 20


@dataclass
class Summary:
    format: str = ""
    rows: int = 0
    skipped_rows: int = 0
    dropped_rows: int = 0
    cut_rows: int = 0
    used_chat_template: bool = False
    is_split: bool = False
    """Whether each reply of a chat has a sample of its own."""
    has_images: bool = False
    stop_token_ids: list[int] = field(default_factory=list)
    longest_prompt: int = 0
    longest_reply: int = 0
    """These two are for KTO, which puts any reply after any prompt."""
    remarks: list[str] = field(default_factory=list)
    """How the files were read."""
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each ending of the sentence "3 rows ...": how many rows, and the first of them."""
    digest: str = ""
    """Of the samples' tokens, images, labels and ratings, in order."""
    blocks: list[tuple[int, str]] = field(default_factory=list)
    """For a stream: `rows` and `digest` at the end of each block."""
    is_partial: bool = False
    """Whether the stream may go on beyond them."""

    def note(self, what: str, origin: str) -> None:
        count, first = self.notes.get(what, (0, origin))
        self.notes[what] = (count + 1, first)

    def sentences(self) -> list[str]:
        return [
            f"{count:,} of {self.rows:,} rows {what}. First: {first}." for what, (count, first) in self.notes.items()
        ]


class TokenStore:
    """Samples by index. Opening it checks the files, and keeps a few numbers per sample in memory."""

    def __init__(self, folder: Path) -> None:
        if (folder / "checksums").read_bytes() != _checksums(folder):
            raise ValueError(f"{folder} is damaged")
        self.summary = Summary(**json.loads((folder / "summary.json").read_text(encoding="utf-8")))
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / "samples.arrow"))).read_all()
        index = pa.ipc.open_file(pa.memory_map(str(folder / "index.arrow"))).read_all()
        self._origins, self._kept, self._images = index["origin"], index["kept"], index["images"]
        self.lengths: NDArray[np.int32] = index["length"].to_numpy()
        self.label_counts: NDArray[np.int32] = index["labelled"].to_numpy()
        self.rows: NDArray[np.int64] = index["row"].to_numpy()
        """The row that each sample came from. The pieces of a long document share one."""
        self.digests: NDArray[np.uint64] = index["digest"].to_numpy()
        """Equal for samples with equal tokens and images."""
        self.ratings: NDArray[np.float64] = index["rating"].to_numpy()
        self.last_tokens: NDArray[np.int32] = index["last"].to_numpy()
        self.largest_token = int(index["largest"].to_numpy().max(initial=0))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        input_ids, labels = (self._table[key][index].values.to_numpy().astype(np.int64) for key in _TOKENS)
        origin, kept = self._origins[index].as_py(), self._kept[index].as_py()
        return Sample(input_ids, labels, origin, float(self.ratings[index]), kept, self.images(index))

    def images(self, index: int) -> tuple[Image, ...]:
        listed = json.loads(self._images[index].as_py()) if self.summary.has_images else ()
        return tuple(Image(digest, path, tuple(size), *place) for digest, path, size, *place in listed)

    def distinct(self, column: str) -> set[int]:
        """Of all samples' `input_ids` or `labels`. A store that does not hold its tokens itself gives none."""
        chunks = self._table[column].chunks if column in self._table.column_names else ()
        return {token for chunk in chunks for token in chunk.values.unique().to_pylist()}


class StoreWriter:
    """Collects samples and writes them in batches, so that memory does not grow with the data."""

    def __init__(self, index_file: Any, samples_file: Any, columns: dict[str, Any]) -> None:
        self.summary = Summary()
        self.label_count = 0
        self._files = [(index_file, _INDEX), (samples_file, columns)]
        self._pending: dict[str, list[Any]] = {key: [] for key in _INDEX | columns}
        self._pending_tokens = 0
        self._digest = hashlib.sha256()

    def add(self, sample: Sample, row: int, **place: Any) -> None:
        """`place` says where the tokens are, for a store that does not hold them itself."""
        input_ids, labels = sample.input_ids.astype(np.int32), sample.labels.astype(np.int32)
        content, images = hashlib.sha256(input_ids.data), "[]"
        if sample.images:
            content.update("".join(image.digest for image in sample.images).encode())
            images, self.summary.has_images = json.dumps(list(map(astuple, sample.images))), True
        digest = content.digest()[:8]
        self._digest.update(digest)
        self._digest.update(labels.data)
        if sample.rating:
            self._digest.update(repr(sample.rating).encode())
        labelled = sample.num_label_tokens
        if not labelled:  # A prompt's cells decide its rewards, and so what is trained.
            self._digest.update(sample.row.encode())
        self.label_count += labelled
        values: dict[str, Any] = {"origin": sample.origin, "row": row, "length": len(sample), "labelled": labelled}
        values |= {"rating": sample.rating, "last": input_ids[-1], "largest": max(input_ids.max(), labels.max())}
        values |= {
            "kept": sample.row,
            "images": images,
            "digest": int.from_bytes(digest),
            **(place or {"input_ids": input_ids, "labels": labels}),
        }
        for key, value in values.items():
            self._pending[key].append(value)
        # A sample's bookkeeping weighs about as much as 64 tokens.
        self._pending_tokens += len(sample) + len(sample.row) // 8 + 64
        if self._pending_tokens >= _TOKENS_PER_BATCH:
            self.flush()

    def flush(self) -> None:
        for file, columns in self._files:
            file.write_batch(
                pa.record_batch({key: pa.array(self._pending[key], kind) for key, kind in columns.items()})
            )
        self._pending = {key: [] for key in self._pending}
        self._pending_tokens = 0
        self.summary.digest = self._digest.hexdigest()


@contextmanager
def write_store(folder: Path, columns: dict[str, Any] = _TOKENS) -> Iterator[StoreWriter]:
    with (
        pa.ipc.new_file(str(folder / "index.arrow"), pa.schema(_INDEX)) as index_file,
        pa.ipc.new_file(str(folder / "samples.arrow"), pa.schema(columns)) as samples_file,
    ):
        writer = StoreWriter(index_file, samples_file, columns)
        yield writer
        writer.flush()
    (folder / "summary.json").write_text(json.dumps(asdict(writer.summary)), encoding="utf-8")
    (folder / "checksums").write_bytes(_checksums(folder))


def _checksums(folder: Path) -> bytes:
    names = "summary.json", "index.arrow", "samples.arrow"
    return json.dumps([size_and_checksum(folder / name) for name in names]).encode()
