"""Importing the code that a config names."""

import hashlib
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from meshtune.components.errors import UserError, first_line


@contextmanager
def importing_from_working_directory() -> Iterator[None]:
    """As `python -m meshtune` does. A user's function may import its neighbours when it is called, long after."""
    folder = str(Path.cwd())
    if is_added := folder not in sys.path:
        sys.path.append(folder)
    try:
        yield
    finally:
        if is_added and folder in sys.path:
            sys.path.remove(folder)


def import_target(name: str, key: str) -> Any:
    """What `package.module.name` or `path/to/file.py:name` stands for. Importing it runs the user's code."""
    file, _, attribute = name.rpartition(":")
    try:
        with importing_from_working_directory():
            if file.endswith(".py"):
                return getattr(_import_file(Path(file).expanduser().resolve()), attribute)
            return pkgutil.resolve_name(name)
    except Exception as error:  # A module can raise anything while it is imported.
        raise UserError(f"{key}: cannot import '{name}': {first_line(error)}") from None


def _import_file(path: Path) -> ModuleType:
    """Once for each version of the file, which may be edited between two runs of a notebook."""
    source = path.read_bytes()
    name = f"{path}@{hashlib.sha256(source).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
