"""An image that a row names, holds or links to, as a checked file on this machine."""

import base64
import hashlib
import json
import os
import re
import urllib.request
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import quote, unquote, urlsplit

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.data import pixels
from meshtune.components.data.formats.examples import ImageSource
from meshtune.components.data.reading.rows import excerpt
from meshtune.components.data.sample import Image
from meshtune.components.data.tokenizing.cache import Outdated, cache_root, file_stamp
from meshtune.components.errors import first_line

_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_LARGEST_DOWNLOAD, _SECONDS_TO_ANSWER = 100_000_000, 30
_STAMPS = "image_files.json"


class ImageFiles:
    def __init__(self, config: DatasetConfig, section: str) -> None:
        self._config, self._section = config, section
        self._stamps: dict[str, list[int] | None] = {}
        """Of every file that was looked for. One that is missing now may be there next time."""
        self._named = lru_cache(maxsize=100_000)(self._read_named)

    def read(self, source: ImageSource, folder: Path) -> Image:
        """`folder` is that of the data file. A fault is a `BadImage`."""
        if isinstance(source, bytes):
            return self._kept(source, "in the row")
        if source.startswith("data:"):
            try:
                return self._kept(base64.b64decode(source.partition(";base64,")[2]), "in the row")
            except ValueError:
                raise pixels.BadImage(f"the image {excerpt(source)} is not valid base64") from None
        return self._named(source, folder)

    def write_stamps(self, folder: Path) -> None:
        (folder / _STAMPS).write_text(json.dumps(self._stamps), encoding="utf-8")

    def _read_named(self, source: str, folder: Path) -> Image:
        scheme = url[1].lower() if (url := _URL.match(source)) else None
        if scheme not in (None, "file"):
            return self._kept(self._download(source, scheme), excerpt(source))
        name = os.path.expanduser(unquote(source[len("file://") :]) if scheme else source)  # noqa: PTH111
        root = os.path.expanduser(self._config.image_folder or folder)  # noqa: PTH111  It raises for no unknown user.
        path = str(Path(root, name).absolute())
        if (stamp := _stamp(path)) is None and "\\" in name:  # The list was made on Windows.
            self._stamps[path] = None
            stamp = _stamp(path := str(Path(root, name.replace("\\", "/")).absolute()))
        self._stamps[path] = stamp
        try:
            data = pixels.read_bytes(path)
        except pixels.BadImage as fault:
            hint = f". If paths start in another folder, set {self._section}.image_folder"
            raise pixels.BadImage(f"{fault}{hint * (stamp is None and not Path(name).is_absolute())}") from None
        return pixels.describe(data, path, repr(path))

    def _download(self, url: str, scheme: str | None) -> bytes:
        if scheme not in ("http", "https"):
            raise pixels.BadImage(f"the image {excerpt(url)} is no http or https URL. Download it, and give its path")
        if not self._config.fetch_images:
            raise pixels.BadImage(
                f"the image {excerpt(url)} is a URL. To download the images that the data links to, "
                f"set {self._section}.fetch_images: true"
            )
        try:
            parts = urlsplit(url)
            address = parts._replace(path=quote(parts.path, safe="/%:@!$&'()*+,;=")).geturl()
            request = urllib.request.Request(address, headers={"User-Agent": "meshtune"})
            with urllib.request.urlopen(request, timeout=_SECONDS_TO_ANSWER) as response:
                data = response.read(_LARGEST_DOWNLOAD + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise pixels.BadImage(f"the image {excerpt(url)} cannot be fetched: {first_line(error)}") from None
        if len(data) > _LARGEST_DOWNLOAD:
            raise pixels.BadImage(f"the image {excerpt(url)} is over the limit of {_LARGEST_DOWNLOAD:,} bytes")
        return data

    def _kept(self, data: bytes, name: str) -> Image:
        """In a file of the cache, so that a step reads no more than its own images."""
        digest = hashlib.sha256(data).hexdigest()
        path = cache_root().absolute() / "images" / digest[:2] / digest
        image = pixels.describe(data, str(path), name)
        if not path.is_file() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(data)
            Path(file.name).chmod(path.parent.stat().st_mode & 0o666)  # A cache may be shared.
            Path(file.name).replace(path)
        self._stamps[str(path)] = _stamp(str(path))
        return image


def check_stamps(folder: Path) -> None:
    """The data file does not say when an image is replaced, so prepared data lists the files that it was made from."""
    for path, stamp in json.loads((folder / _STAMPS).read_text(encoding="utf-8")).items():
        if _stamp(path) != stamp:
            raise Outdated(f"The image {path!r} has changed since it was read.")


def _stamp(path: str) -> list[int] | None:
    try:
        return file_stamp(Path(path))
    except (OSError, ValueError):
        return None
