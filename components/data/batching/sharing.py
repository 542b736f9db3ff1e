"""How much of their beginnings two samples share. Different images stand behind equal tokens, so those count too."""

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.sample import Image, common_prefix


def shared_length(
    first: NDArray[np.int64], second: NDArray[np.int64], of_first: tuple[Image, ...], of_second: tuple[Image, ...]
) -> int:
    """An image is shared only if all of them are, because a processor may pad each to a sample's largest."""
    starts = [images[0].start for images in (of_first, of_second) if images and of_first != of_second]
    return min([common_prefix(first, second), *starts])


def sharing_key(tokens: NDArray[np.int64], images: tuple[Image, ...]) -> bytes:
    """It sorts samples with the same images side by side, and among them those with a common prefix."""
    # Big-endian bytes sort as the tokens do.
    return "".join(image.digest for image in images).encode() + b"\0" + tokens.astype(">u4").tobytes()
