"""A hub model as a folder: one commit's snapshot in the Hugging Face cache.

Libraries are given that folder, so they never ask the hub and never mix commits. A node's ranks take turns to fetch,
and all but the first find the files there.
"""

import json
import logging
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import quote_plus

from filelock import FileLock
from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache
from transformers.utils import CHAT_TEMPLATE_DIR
from transformers.utils.hub import cached_file, cached_files, extract_commit_hash

from meshtune.components.data.tokenizing.cache import cache_root
from meshtune.components.errors import UserError, first_line

logger = logging.getLogger(__name__)

# What comes with a model beside its config and weights, and goes on into an export.
TOKENIZER_FILES = (
    *("tokenizer*", "*_tokens*.json", "tekken.json", "vocab*", "merges*", "*.model", "*.tiktoken", "*.spm"),
    *("*.codes", "*.tokenizer", "chat_template.*", f"{CHAT_TEMPLATE_DIR}/*"),
)
NOTICES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
MODEL_FILES = ("*processor*.json", *NOTICES)
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Home:
    name: str
    """A hub id or a path, as the user gave it."""
    folder: Path
    commit: str | None = None
    """None unless it is from the hub."""
    subfolder: str = ""
    """`folder` ends with it."""

    @classmethod
    def fetch(cls, name: str, revision: str | None = None, subfolder: str = "") -> Self:
        """With all its files but the weights."""
        if Path(name).exists():
            if not Path(name, subfolder).exists():
                raise OSError(f"it has no subfolder '{subfolder}'.")
            return cls(name, Path(name, subfolder), None, subfolder)
        with _taking_turns(name):
            # This one request settles the commit. If the hub is out of reach, the cache answers it.
            where = {"revision": revision, "subfolder": subfolder}
            look_for = partial(cached_file, name, _raise_exceptions_for_missing_entries=False, **where)
            found = look_for("tokenizer_config.json") or look_for("config.json") or look_for(ADAPTER_CONFIG)
            if not (found := found or cached_file(name, "config.json", **where)):  # For the client's own reason.
                raise OSError("it has no config.json.")
            home = cls(name, Path(found).parent, extract_commit_hash(found, None), subfolder)
            if not is_offline_mode():
                home._download_side_files(Path(found).name)
        return home

    @property
    def location(self) -> str:
        """The hub id or the absolute path."""
        return self.name if self.commit else str(Path(self.name).resolve())

    def holds_an_adapter(self) -> bool:
        """Some adapters come with a copy of config.json. A folder with a model's weights too is that model."""
        if not (self.folder / ADAPTER_CONFIG).is_file():
            return False
        names = (name + end for end in (".index.json", "") for name in ("model.safetensors", "pytorch_model.bin"))
        return not ((self.folder / "config.json").is_file() and any(map(self._has, names)))

    def adapter_file(self) -> Path | None:
        """Downloads it, if it is missing."""
        names = "adapter_model.safetensors", "adapter_model.bin"
        with _taking_turns(self.name) if self.commit else nullcontext():
            return next((self.folder / name for name in names if self._has(name)), None)

    def weight_files(self) -> list[Path]:
        """Downloads those that are missing, several at a time."""
        try:
            with _taking_turns(self.name) if self.commit else nullcontext():
                files = self._weights("model.safetensors") or self._weights("pytorch_model.bin")
            for file in files:
                file.open("rb").close()
        except Exception as error:  # The hub client raises its HTTP library's too.
            raise UserError(f"model: cannot get the weights of '{self.name}': {first_line(error)}") from None
        if not files:
            raise UserError(
                f"model: '{self.name}' has no model.safetensors. For random weights, name it in model.config instead."
            )
        return files

    def _weights(self, name: str) -> list[Path]:
        if self._has(name):
            return [self.folder / name]
        if not self._has(index := f"{name}.index.json"):
            return []
        shards = sorted(set(json.loads((self.folder / index).read_bytes())["weight_map"].values()))
        if self.commit and (missing := [shard for shard in shards if not (self.folder / shard).is_file()]):
            logger.info("Downloading %d weight files of %s.", len(missing), self.name)
            cached_files(self.name, list(map(self._path, missing)), revision=self.commit)
        return [self.folder / shard for shard in shards]

    def _has(self, name: str) -> bool:
        # The cache also remembers which files a commit does not have.
        if self.commit and try_to_load_from_cache(self.name, self._path(name), revision=self.commit) is None:
            cached_file(self.name, self._path(name), revision=self.commit, _raise_exceptions_for_missing_entries=False)
        return (self.folder / name).is_file()

    def _download_side_files(self, known_file: str) -> None:
        def download(*patterns: str, ignored: str | None = None) -> None:
            wanted = list(map(self._path, patterns))
            snapshot_download(self.name, revision=self.commit, allow_patterns=wanted, ignore_patterns=ignored)

        try:
            download(*TOKENIZER_FILES, *MODEL_FILES, "*.json", "*.txt", "*.py", ignored=self._path("*/*"))
            download(f"{CHAT_TEMPLATE_DIR}/*", known_file)  # The client complains if nothing matches.
        except Exception as error:
            logger.warning(
                "Using only those files of %s that are in the cache, which may lack its chat template: %s",
                self.name,
                first_line(error),
            )

    def _path(self, name: str) -> str:
        return Path(self.subfolder, name).as_posix()


@contextmanager
def _taking_turns(name: str) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # The lock only saves requests. The hub's cache has locks of its own.
            cache_root().mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(cache_root() / f"{quote_plus(name)}.{platform.node()}.lock"))
        yield
