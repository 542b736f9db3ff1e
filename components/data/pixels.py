"""Image files to upright RGB pixels. Pillow is imported on use: text needs none, and `load_processor` asks for it."""

import base64
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from meshtune.components.data.sample import Image
from meshtune.components.errors import UserError, first_line

_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


class BadImage(UserError):
    """One image cannot be used. Whoever catches this knows its row."""


def read_bytes(path: str) -> bytes:
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise BadImage(f"the image {path!r} is not a file")
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise BadImage(f"the image {path[:300]!r} cannot be read: {cause}") from None


def describe(data: bytes, path: str, name: str) -> Image:
    """It decodes the file, so that a damaged one is found before the run. `name` is what messages call it."""
    with _opened(data, name) as picture:
        if picture.format not in ("JPEG", "MPO"):
            size = _upright(picture).size
        else:
            size = picture.size[::-1] if picture.getexif().get(_ORIENTATION) in _SIDEWAYS else picture.size
            picture.draft(None, (1, 1))  # This still reads every block, at an eighth of the size.
            picture.load()
    return Image(hashlib.sha256(data).hexdigest(), path, size, stop=0)


def load(image: Image, data: bytes | None = None) -> Any:
    """As a PIL image. `data` stands in for its file."""
    data = read_bytes(image.path) if data is None else data
    if hashlib.sha256(data).hexdigest() != image.digest:
        raise BadImage(f"the image {image.path!r} has changed since the data was prepared. Restore it, or start again")
    with _opened(data, repr(image.path)) as picture:
        return _as_rgb(_upright(picture))


def blank(size: tuple[int, int]) -> Any:
    import PIL.Image

    return PIL.Image.new("RGB", size)


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image, without importing Pillow."""
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def as_png(picture: Any) -> bytes:
    _as_rgb(_upright(picture)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def as_data_url(picture: Any) -> str:
    """A PIL image as a cell of JSON."""
    return f"data:image/png;base64,{base64.b64encode(as_png(picture)).decode()}"


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Any]:
    import PIL.Image

    PIL.Image.init()
    formats = [kind for kind in PIL.Image.ID if kind != "EPS"]  # That is a program, which Pillow would run.
    try:
        yield PIL.Image.open(io.BytesIO(data), formats=formats)
    except PIL.UnidentifiedImageError:
        raise BadImage(f"the image {name} is in no format that Pillow reads. Save it as PNG or JPEG") from None
    except Exception as error:  # Each format's decoder has its own errors.
        raise BadImage(f"the image {name} cannot be decoded: {first_line(error)}") from None


def _upright(picture: Any) -> Any:
    import PIL.ImageOps

    return PIL.ImageOps.exif_transpose(picture)


def _as_rgb(picture: Any) -> Any:
    import PIL.Image

    if picture.mode.startswith(("I", "F")):  # Pillow would clip these at 255, which makes a scan white.
        values = np.nan_to_num(np.asarray(picture, dtype=np.float64))
        low, high = (0, 65535) if picture.mode.startswith("I;16") else (values.min(), values.max())
        picture = PIL.Image.fromarray(np.round((values - low) * 255 / (high - low or 1)).astype(np.uint8))
    if picture.has_transparency_data:  # What lies under a clear pixel is arbitrary, and often as black as the drawing.
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
