"""Which reader a file gets."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import pyarrow.parquet as pq

from meshtune.components.data.reading.json_files import read_json
from meshtune.components.data.reading.rows import DataFile, Reading, Row, printable
from meshtune.components.data.reading.tables import read_delimited, read_text
from meshtune.components.data.reading.workbooks import read_workbook
from meshtune.components.errors import UserError, first_line


def arrow_rows(name: str, records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Rows from Arrow, which gives each nested object the keys of all the others, as nulls."""
    for number, record in enumerate(records, 1):
        yield Row(f"{name}:{number}", {column: _without_null_keys(cell) for column, cell in record.items()})


def _without_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_null_keys(item) for item in value]
    return value


def read_parquet(file: DataFile, reading: Reading) -> Iterator[Row]:
    with pq.ParquetFile(file.path) as parquet:
        batches = parquet.iter_batches(batch_size=256)
        yield from arrow_rows(file.name, (record for batch in batches for record in batch.to_pylist()))


READERS: dict[str, Callable[[DataFile, Reading], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_text,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


def ending(name: str) -> str:
    """`.csv` for both `a.csv` and `A.CSV.gz`."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read_file(file: DataFile, reading: Reading) -> Iterator[Row]:
    try:
        yield from READERS[ending(file.name)](file, reading)
    except UserError:
        raise
    except UnicodeError as error:
        hint = f"If it has another encoding, set {reading.section}.encoding"
        raise UserError(f"{file.name} cannot be read: {printable(first_line(error))}. {hint}.") from error
    except Exception as error:  # gzip, zip, XML and Parquet each have their own errors for a damaged file.
        raise UserError(f"{file.name} cannot be read: {printable(first_line(error))}") from error
