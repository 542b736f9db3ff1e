"""What OmegaConf and Hydra add to a config, `${..}` and `defaults:`, with each addition counted against the limits."""

import copy
import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra import initialize
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from meshtune.components.config.limits import LONGEST_CHAIN, Budget
from meshtune.components.config.parsing import read, resolve_scalars
from meshtune.components.config.tree import mapped
from meshtune.components.errors import UserError

SCHEME = "meshtune"
"""Hydra reads the folders of its search path that start with this through `_Source`."""
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{")
_REFERENCE_TO_A_KEY = re.compile(r"(?<!\\)\$\{(\w[\w.]*)\}")
_LONG_TEXT = 1000


class Expansion:
    """OmegaConf works a reference out anew at each use, and has no hook for counting. So each text that could cost
    something is replaced by a call of our own resolver, which counts and then has OmegaConf read the text in its place.
    """

    def __init__(self, name: str, default_of: Callable[[str], Any]) -> None:
        self.budget = Budget(name)
        self.refusal: UserError | None = None
        self._default_of = default_of
        self._texts: list[str] = []
        self._chain = 0

    def counted_file(self, contents: Any) -> Any:
        """Its `defaults:` are names, and Hydra resolves those by rules of its own."""
        if isinstance(contents, dict) and "defaults" in contents:
            return self.counted(contents) | {"defaults": resolve_scalars(contents["defaults"], lambda *_: True)}
        return self.counted(contents)

    def counted(self, node: Any) -> Any:
        return mapped(node, self._as_a_call)

    def _as_a_call(self, _key: str, value: Any) -> Any:
        if not isinstance(value, str) or ("${" not in value and len(value) < _LONG_TEXT):
            return value
        self._texts.append(_REFERENCE_TO_A_KEY.sub(self._or_its_default, value))
        return f"${{{SCHEME}:{len(self._texts) - 1}}}"

    def _or_its_default(self, reference: re.Match[str]) -> str:
        default = self._default_of(reference[1])
        return reference[0] if default is None else f"${{oc.select:{reference[1]},{json.dumps(default)}}}"

    def resolve(self, index: int, *, _parent_: Any, _node_: Any) -> Any:
        text, key, call = self._texts[index], _node_._key(), _node_._value()
        self._chain += 1
        try:
            if self._chain > LONGEST_CHAIN:
                raise UserError(f"{self.budget.name}: a ${{..}} leads through more than {LONGEST_CHAIN} others.")
            self.budget.spend("references", len(_REFERENCE.findall(text)))
            _parent_[key] = text
            value = _parent_[key]
            self.budget.count_all(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
        except UserError as refusal:
            self.refusal = refusal
            raise
        finally:
            self._chain -= 1
            _parent_[key] = call
        return value


_current: ContextVar[Expansion] = ContextVar("expansion")
_REGISTRIES_ARE_GLOBAL = threading.RLock()


@contextmanager
def expanding(name: str, default_of: Callable[[str], Any]) -> Iterator[Expansion]:
    """Our resolver, and those that Hydra adds, go into a copy of OmegaConf's registry."""
    with _REGISTRIES_ARE_GLOBAL:
        found, BaseContainer._resolvers = BaseContainer._resolvers, dict(BaseContainer._resolvers)
        token = _current.set(expansion := Expansion(name, default_of))
        try:
            OmegaConf.register_new_resolver(SCHEME, expansion.resolve, replace=True)
            yield expansion
        finally:
            _current.reset(token)
            BaseContainer._resolvers = found
            if expansion.refusal:  # OmegaConf has wrapped it in an error of its own, or dropped it.
                raise expansion.refusal from None


@contextmanager
def own_hydra() -> Iterator[None]:
    """Inside `expanding`, a Hydra on a copy of the global state. The calling program may be a Hydra app itself."""
    Plugins.instance()  # Plugins fill the store when they are imported, which happens only once.
    found = Singleton._instances
    Singleton._instances = copy.deepcopy({kind: it for kind, it in found.items() if kind is not GlobalHydra})
    try:
        Plugins.instance().register(_Source)
        with initialize(config_path=None, version_base="1.3"):
            yield
    finally:
        Singleton._instances = found


class _Source(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        contents = read(path)
        header = self._get_header_dict(path.read_text("utf-8-sig", errors="replace")[:512])
        included = _Included(self.provider, str(path), OmegaConf.create(_current.get().counted_file(contents)), header)
        included.contents = contents
        return included


class _Included(ConfigResult):
    contents: Any

    def __getattribute__(self, name: str) -> Any:
        # Hydra loads a file once, and then asks for its own defaults each time that it is included.
        if name == "defaults_list":
            _current.get().budget.spend("included files")
            _current.get().budget.count_all(self.contents)
        return super().__getattribute__(name)
