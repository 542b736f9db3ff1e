"""From `path`, `name` and `split` to the files or the hub dataset that they mean, and to their rows."""

import difflib
import glob
import logging
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from meshtune.components.config.dataset import ROW_SLICE, DatasetConfig
from meshtune.components.data.reading.json_files import read_json
from meshtune.components.data.reading.rows import DataFile, Reading, Row, printable
from meshtune.components.data.reading.tables import arrow_rows, read_delimited, read_parquet, read_text
from meshtune.components.data.reading.workbooks import read_workbook
from meshtune.components.errors import UserError, first_line, suggest

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")
_MEGATRON_ENDINGS = (".idx", ".bin")
READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    ".txt": read_text,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


@dataclass(frozen=True)
class Source:
    label: str
    files: list[DataFile]
    """The files whose bytes decide the rows."""
    dataset: Any = None
    """What yields their rows as dicts, such as a `datasets.Dataset`, if no reader of ours does."""
    version: Any = None
    """For a stream from the hub, what stands for the bytes that are not fetched."""
    shard_order: tuple[int, ...] = ()
    """By default, that of their names."""

    @property
    def num_shards(self) -> int:
        if self.dataset is None:
            return len(self.files)
        return 1 if self.version is None else self.dataset.num_shards

    @property
    def is_megatron(self) -> bool:
        return self.dataset is None and all(ending(file.name) == ".idx" for file in self.files)

    def rows(self, reading: Reading) -> Iterator[Row]:
        for index in self.shard_order or range(self.num_shards):
            if self.dataset is None:
                yield from read_file(self.files[index], reading)
            elif self.version is None:
                yield from arrow_rows(self.label, self.dataset)
            else:
                yield from self._streamed_rows(index)

    def _streamed_rows(self, index: int) -> Iterator[Row]:
        name = self.files[index].name if len(self.files) == self.num_shards else f"{self.label} shard {index + 1}"
        try:
            yield from arrow_rows(name, self.dataset.shard(self.num_shards, index))
        except Exception as error:  # The network's, and each file format's.
            raise UserError(f"{name} cannot be read: {printable(first_line(error))}") from error


def ending(name: str) -> str:
    """`.csv` for both `a.csv` and `A.CSV.gz`."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read_file(file: DataFile, reading: Reading) -> Iterator[Row]:
    reading.folder = None if file.url else file.path.absolute().parent
    try:
        yield from READERS[ending(file.name)](file, reading)
    except UserError:
        raise
    except UnicodeError as error:
        hint = f"If it has another encoding, set {reading.section}.encoding"
        raise UserError(f"{file.name} cannot be read: {printable(first_line(error))}. {hint}.") from error
    except Exception as error:  # gzip, zip, XML and Parquet each have their own errors for a damaged file.
        raise UserError(f"{file.name} cannot be read: {printable(first_line(error))}") from error


def find_source(config: DatasetConfig, section: str) -> Source:
    """`section` is `dataset` or `validation_dataset`. It names the keys in messages, and picks the default split."""
    try:
        return _find_source(Path(config.path).expanduser(), config, section)
    except OSError as error:
        raise UserError(
            f"{section}.path: {_shown(error.filename or config.path)} cannot be read: {error.strerror}."
        ) from None
    except (RuntimeError, ValueError) as error:  # Such as an unknown user after ~, or a null character.
        raise UserError(f"{section}.path: {_shown(config.path)} cannot be read: {first_line(error)}") from None


def check_exists(config: DatasetConfig, section: str) -> None:
    """Fails as `find_source` does for a path that names nothing. It opens no dataset, and asks no hub."""
    if not (_may_be_on_the_hub(config.path) or os.path.lexists(os.path.expanduser(config.path))):  # noqa: PTH111
        find_source(config, section)


def _may_be_on_the_hub(path: str) -> bool:
    return bool(_HUB_ID.fullmatch(path)) and ending(path) not in (*READERS, *_MEGATRON_ENDINGS)


def _shown(path: object) -> str:
    text = printable(str(path))
    return text if len(text) <= 200 else f"{text[:100]}...{text[-50:]}"


def _find_source(path: Path, config: DatasetConfig, section: str) -> Source:
    if config.revision is not None and (path.exists() or _matching_files(path)):
        raise UserError(f"{section}.revision applies to hub datasets, not to {config.path}. Remove it.")
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _saved_dataset(path, config, section)
    if path.is_dir() and _declares_configs(path / "README.md"):
        return _hub_dataset(str(path), config, section)
    if path.is_dir():
        paths = _split_of_folder(path, config, section)
    elif paths := _matching_files(path):
        # To `datasets` a lone file is the split `train`, and configs that were written for it say so.
        if config.split is not None and not (config.split == "train" and path.is_file()):
            raise UserError(f"{section}.split applies to hub datasets and folders, not to {config.path}. Remove it.")
    elif _may_be_on_the_hub(config.path):
        return _hub_dataset(config.path, config, section)
    else:
        siblings = [str(sibling) for sibling in path.parent.glob("*")]
        hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(str(path), siblings, 1, 0.85))
        raise UserError(f"{section}.path: no file matches {path.absolute()}.{hint}")

    source = Source(printable(path.name or config.path), _named(paths, section))
    if config.name is not None and any(ending(file.name) != ".xlsx" for file in source.files):
        raise UserError(f"{section}.name applies to hub datasets and workbooks, not to {config.path}. Remove it.")
    return source


def _matching_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (index := Path(f"{path}.idx")).is_file():  # Megatron names a pair by its common prefix.
        return [index]
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207  Path.glob takes no absolute pattern.
    return sorted(match for match in matches if match.is_file())


def _named(paths: list[Path], section: str) -> list[DataFile]:
    paths = list(dict.fromkeys(path.with_suffix(".idx") if path.suffix == ".bin" else path for path in paths))
    root = os.path.commonpath([path.absolute().parent for path in paths])
    files = [DataFile(printable(str(path.absolute().relative_to(root))), path) for path in paths]
    unknown = [file.name for file in files if ending(file.name) not in READERS]
    if unknown and any(ending(file.name) != ".idx" for file in files):
        raise UserError(f"{section}.path: {unknown[0]} is not a kind of file that is read. Use {', '.join(READERS)}.")
    return files


def _files_under(folder: Path) -> Iterator[Path]:
    """Unlike `rglob`, this fails on a folder that cannot be opened, and does not leave its data out."""
    for path in folder.iterdir():
        if path.name.startswith((".", "~$", "__MACOSX", "lost+found")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _files_under(path)


def _split_of_folder(folder: Path, config: DatasetConfig, section: str) -> list[Path]:
    """The folder's data files. Where their names say train and test, only one split's."""
    names = [path.relative_to(folder) for path in sorted(_files_under(folder))]
    data = [name for name in names if ending(name.name) in (*READERS, ".idx")]
    # Beside other data, a text file is a licence or a note.
    data = [name for name in data if ending(name.name) != ".txt"] or data
    if not data:
        raise UserError(f"{section}.path: {folder} holds no file that ends in {', '.join(READERS)} or .idx.")
    splits: dict[str, list[Path]] = {}
    for name in data:
        word = _SPLIT_WORD.search(str(name).lower())
        split = "train" if not word else word[1] if word[1] in ("train", "test") else "validation"
        splits.setdefault(split, []).append(name)
    chosen = splits[_choose_split(splits, config, section)]
    if left_out := sorted(set(names) - set(chosen) - {name.with_suffix(".bin") for name in chosen}):
        listing = printable(", ".join(map(str, left_out[:5])))
        logger.info("%s: reading %d of its files, and not %d others (%s).", folder, len(chosen), len(left_out), listing)
    return [folder / name for name in chosen]


def _choose_split(available: Collection[str], config: DatasetConfig, section: str) -> str:
    if config.split is None and len(available) == 1:
        return next(iter(available))
    split = config.split or ("train" if section == "dataset" else "validation")
    if split not in available:
        raise UserError(f"{section}.split: {config.path} has no split {split!r}. {suggest(split, available)}")
    return split


def _declares_configs(card: Path) -> bool:
    return card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None


def _saved_dataset(folder: Path, config: DatasetConfig, section: str) -> Source:
    import datasets

    if config.name is not None:
        raise UserError(f"{section}.name applies to hub datasets and workbooks, not to {config.path}. Remove it.")
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise UserError(f"{section}.path: {folder} cannot be loaded: {first_line(error)}") from error
    splits = saved if isinstance(saved, dict) else {"train": saved}
    split = _choose_split(splits, config, section)
    return _arrow_source(f"{folder.absolute().name}[{split}]", splits[split])


def _hub_dataset(location: str, config: DatasetConfig, section: str) -> Source:
    import datasets

    pinned = {"revision": config.revision} if config.revision else {}
    try:
        builder = datasets.load_dataset_builder(location, config.name, **pinned)
        files = {str(split): list(urls) for split, urls in (builder.config.data_files or {}).items()}
        # Anything else in `split` is an expression such as `train[:10%]`, which the library checks.
        plain = config.split is None or config.split.isidentifier()
        if config.streaming and not plain:
            raise UserError(f"{section}.split: a stream takes a plain name. For its first rows, set {section}.limit.")
        available = files or builder.info.splits
        split = _choose_split(available, config, section) if plain and available else config.split or "train"
        label = f"{Path(location).name}[{split}]"
        urls = files.get(split, [])
        # The library would guess a type for each column, and turn `007` into 7.
        is_ours = bool(urls) and builder.name in ("csv", "json") and all(ending(url) in READERS for url in urls)
        if config.streaming:
            return _stream(builder, split, label, is_ours)
        if is_ours:
            paths = datasets.DownloadManager().download(urls)
            return Source(label, [DataFile(Path(url).name, Path(path)) for url, path in zip(urls, paths, strict=True)])
        if config.shuffle_seed is not None and (drawn := ROW_SLICE.fullmatch(split)):
            whole = datasets.load_dataset(location, config.name, split=drawn[1], **pinned)
            rows = range(len(whole))[slice(*(int(end) if end else None for end in drawn.groups()[1:]))]
            shuffled = whole.shuffle(seed=config.shuffle_seed, keep_in_memory=True)
            return _arrow_source(label, shuffled.select(rows, keep_in_memory=True))
        return _arrow_source(label, datasets.load_dataset(location, config.name, split=split, **pinned))
    except UserError:
        raise
    except Exception as error:  # The library raises a dozen kinds, for the network, the id, the name and the data.
        local = "" if Path(location).exists() else "is no local file or folder, and "
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise UserError(f"{section}.path: {location} {local}did not load as a hub dataset: {cause}") from error


def _stream(builder: Any, split: str, label: str, is_ours: bool) -> Source:
    urls = builder.config.data_files[split]
    shards = [DataFile(printable(Path(url).name), Path(url), url) for url in urls]
    # The origins are the hub's commit or local files' times. The folder's name has a hash of the card.
    version = [list(urls), urls.origin_metadata, builder.cache_dir]
    if builder.name == "parquet" and all(ending(url) == ".parquet" for url in urls):
        # The library reads on to a shard's end, so it is used only for what a card asks beyond plain rows.
        is_ours = not (builder.config.columns or builder.config.filters or "Json(" in repr(builder.info.features))
    if is_ours:
        return Source(label, shards, None, version)
    stream = builder.as_streaming_dataset(split)
    return Source(label, shards, stream.decode(False) if _has_images(stream) else stream, version)


def _has_images(dataset: Any) -> bool:
    return "Image(" in repr(dataset.features)


class _Undecoded:
    """A dataset's rows with each image as its file's bytes or path, which the library would decode."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset.with_format("arrow")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (record for batch in self._dataset.iter(32) for record in batch.to_pylist())


def _arrow_source(label: str, dataset: Any) -> Source:
    paths = [Path(entry["filename"]) for entry in dataset.cache_files]
    rows = _Undecoded(dataset) if _has_images(dataset) else dataset
    return Source(label, [DataFile(path.name, path) for path in paths], rows)
