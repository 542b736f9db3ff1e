"""Megatron's `.bin` and `.idx` pairs. The tokens stay where they are; the cache holds only an index of samples."""

import struct
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.data.progress import progress
from meshtune.components.data.reading.rows import BrokenRow, DataFile
from meshtune.components.data.reading.sources import Source
from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.cache import cached, file_stamp
from meshtune.components.data.tokenizing.fitting import check_vocabulary, split_document
from meshtune.components.data.tokenizing.store import Summary, TokenStore, write_store
from meshtune.components.errors import UserError

# Magic, version, token type, number of sequences, number of document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\x00\x00"
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class IndexedPair:
    def __init__(self, index: DataFile) -> None:
        self.name = index.name.removesuffix(".idx") + ".bin"
        self.paths = index.path, index.path.with_suffix(".bin")
        for path in self.paths:
            if not path.is_file() or not path.stat().st_size:
                raise UserError(f"{path} is missing or empty. Megatron data is a .bin and an .idx file, side by side.")
        raw = np.memmap(index.path, mode="r")
        try:
            magic, version, code, sequences, boundaries = _HEADER.unpack_from(raw.data)
            if (magic, version) != (_MAGIC, 1) or code not in _TOKEN_TYPES:
                raise ValueError
            lengths = np.frombuffer(raw, "<i4", sequences, _HEADER.size)
            documents = np.frombuffer(raw, "<i8", boundaries, _HEADER.size + 12 * sequences)
            if boundaries < 1 or documents[0] != 0 or (np.diff(documents, append=sequences) < 0).any():
                raise ValueError
        except (struct.error, ValueError, OverflowError):
            raise UserError(f"{index.name} is not a complete Megatron index of token ids.") from None
        # Sequences lie back to back, so the index's byte pointers add nothing to their lengths.
        starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        token_type = np.dtype(_TOKEN_TYPES[code])
        size, expected = self.paths[1].stat().st_size, int(starts[-1]) * token_type.itemsize
        if size != expected:
            raise UserError(f"{self.name} has {size:,} bytes, but {index.name} describes {expected:,}. Copy it again.")
        self.tokens: NDArray[Any] = np.asarray(np.memmap(self.paths[1], token_type, mode="r"))
        self.bounds = starts[documents if documents[-1] == sequences else np.append(documents, sequences)]
        """Where each document starts, and where the last one ends."""

    def samples(self, document: int, max_length: int, vocab_size: int, summary: Summary) -> list[tuple[int, Sample]]:
        """The document's pieces, each with its place among the tokens."""
        origin = f"{self.name}:{document + 1}"
        start, end = self.bounds[document : document + 2].tolist()
        ids = self.tokens[start:end].astype(np.int64)
        try:
            check_vocabulary(Sample(ids, ids[:0]), vocab_size)
        except BrokenRow as fault:
            raise UserError(f"{origin}: {fault}.") from None
        if len(ids) < 2:
            summary.dropped_rows += 1
            summary.note("are dropped, as they have fewer than two tokens", origin)
            return []
        pieces = split_document(len(ids), max_length)
        return [(start + low, Sample(ids[low:high], ids[low:high], origin)) for low, high in pieces]


class MegatronStore(TokenStore):
    def __init__(self, folder: Path, pairs: list[IndexedPair]) -> None:
        super().__init__(folder)
        self._pairs = pairs

    def __getitem__(self, index: int) -> Sample:
        pair, start = (self._table[key][index].as_py() for key in ("pair", "start"))
        ids = self._pairs[pair].tokens[start : start + int(self.lengths[index])].astype(np.int64)
        return Sample(ids, ids.copy(), self._origins[index].as_py())


def open_megatron(source: Source, config: DatasetConfig, vocab_size: int) -> TokenStore:
    try:
        pairs = [IndexedPair(file) for file in source.files]
    except OSError as error:
        raise UserError(f"{error.filename or config.path} cannot be read: {error.strerror}.") from None

    def build(folder: Path) -> None:
        counts = [len(pair.bounds) - 1 for pair in pairs]
        total = min(sum(counts), config.limit or sum(counts))
        documents = ((number, document) for number, count in enumerate(counts) for document in range(count))
        with (
            write_store(folder, {"pair": pa.int32(), "start": pa.int64()}) as writer,
            progress(islice(documents, total), source.label, lambda: total) as rows,
        ):
            writer.summary.format, writer.summary.rows = "megatron", total
            for row, (number, document) in enumerate(rows):
                for start, sample in pairs[number].samples(document, config.max_length, vocab_size, writer.summary):
                    writer.add(sample, row, pair=number, start=start)
            if not writer.label_count:
                raise UserError(f"{config.path} holds no document of two or more tokens.")

    stamps = [(str(path.resolve()), file_stamp(path)) for pair in pairs for path in pair.paths]
    key = [[pair.name for pair in pairs], stamps, config.max_length, config.limit, vocab_size]
    return cached(key, build, lambda folder: MegatronStore(folder, pairs))
