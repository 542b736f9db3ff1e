"""What a model's stock processor makes of images: their tokens, and the tensors that go with them."""

from __future__ import annotations

import copy
import hashlib
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshtune.components.config.tree import listed
from meshtune.components.data import pixels
from meshtune.components.data.prefetch import Prefetcher
from meshtune.components.data.sample import Image
from meshtune.components.errors import UserError, first_line

if TYPE_CHECKING:
    from torch import Tensor

_BYTES_HELD, _LOADING_THREADS = 512 << 20, 4
_BEFORE, _AFTER = "Look:", "Why?"
# These change the values of pixels, but no size, and take four fifths of the time.
_HASTY = {"do_rescale": False, "do_normalize": False, "resample": 0}
_TEXT_KEYS = ("input_ids", "attention_mask", "text_replacement_offsets")


class _Loaded(NamedTuple):
    tensors: dict[str, Any]
    """Those that depend on the images alone."""
    per_token: dict[str, dict[int, int]]
    """For each of the others, the token ids that get another value than text does."""
    commonest: tuple[int, int]
    """The token that the features replace, and how often it occurs."""


class ImageProcessor:
    """No model is known by name. All is learnt by calling the processor on a short text with the images in it."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        if getattr(processor, "image_token", None) is None:
            raise UserError(f"{type(processor).__name__} has no token for an image, so images have no place in a chat.")
        self.token = str(processor.image_token)
        """What the processor replaces with an image's tokens."""
        self._replacements: dict[tuple[tuple[int, int], ...], tuple[str, ...]] = {}
        self._given: dict[str, bytes] = {}
        self._calling = threading.Lock()  # A call changes the settings of its tokenizer.
        self._loaded = Prefetcher(self._load, _bytes_of, _BYTES_HELD, _LOADING_THREADS)

    @cached_property
    def digest(self) -> str:
        """Of the settings that decide an image's tokens."""
        settings = [type(self.processor).__name__, self.processor.to_dict(), self.placeholder]
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()

    @cached_property
    def placeholder(self) -> str:
        """What the processor's chat template writes for one image: `token`, and any markers around it."""
        if not self.processor.chat_template:
            return self.token
        chats = [[{"type": "image"}] * count + [{"type": "text", "text": _AFTER}] for count in (1, 2)]
        one, two = (self.processor.apply_chat_template([{"role": "user", "content": parts}]) for parts in chats)
        end = next((place for place, pair in enumerate(zip(one, two, strict=False)) if pair[0] != pair[1]), len(one))
        added = one[end - (len(two) - len(one)) : end]
        return added if added.count(self.token) == 1 else self.token

    @cached_property
    def placeholder_ids(self) -> list[int]:
        return self._ids(self.placeholder)

    def replacements(self, images: Sequence[Image]) -> tuple[str, ...]:
        """The text that takes the place of each `token`. Pixels are processed only for sizes that are new.

        Should a processor go by more than the sizes, `inputs` notices.
        """
        sizes = tuple(image.size for image in images)
        if sizes not in self._replacements:
            self._replacements[sizes] = self._find_replacements([self._picture(image) for image in images])
        return self._replacements[sizes]

    def expand(self, input_ids: Sequence[int], pictures: Sequence[Any]) -> tuple[NDArray[np.int64], tuple[Image, ...]]:
        """The tokens and images of a one-off sample. There is a PIL image for each placeholder."""
        images = [self._described(picture) for picture in pictures]
        (token,) = self._ids(self.token)[-1:]
        if (places := input_ids.count(token)) != len(images):
            raise UserError(f"The prompt has {places} places for an image, but there are {len(images)} images.")
        waiting = zip(images, self.replacements(images), strict=True)
        ids: list[int] = []
        placed = []
        for index in input_ids:
            if index != token:
                ids.append(index)
                continue
            (image, text), start = next(waiting), len(ids)
            ids += self._ids(text)
            placed.append(replace(image, start=start, stop=len(ids)))
        return np.array(ids, dtype=np.int64), tuple(placed)

    def inputs(self, input_ids: NDArray[np.int64], images: tuple[Image, ...]) -> dict[str, Tensor]:
        """What the model gets beside `input_ids` and `attention_mask`, as a batch of one. Change no tensor in place."""
        import torch

        loaded = self._loaded[images] if images else _Loaded({}, {}, (-1, 0))
        if np.count_nonzero(input_ids == loaded.commonest[0]) != loaded.commonest[1]:
            raise UserError(
                f"A sample does not have the tokens that {type(self.processor).__name__} makes for its images "
                f"({', '.join(image.path for image in images)}). Their number has to follow from the images' sizes."
            )
        inputs = dict(loaded.tensors)
        for key, of_text in self._text_values.items():
            values = np.full(len(input_ids), of_text.item())
            for token, value in loaded.per_token.get(key, {}).items():
                values[input_ids == token] = value
            inputs[key] = torch.from_numpy(values).to(of_text.dtype)[None]
        return inputs

    def without_strays(self, input_ids: NDArray[np.int64], images: tuple[Image, ...]) -> NDArray[np.int64]:
        """A sampled reply may have the token that features replace. A stock model has to be shown text in its place."""
        is_stray = (input_ids == self._loaded[images].commonest[0]) & (np.arange(len(input_ids)) >= images[-1].stop)
        return np.where(is_stray, self._ids(_AFTER)[0], input_ids) if is_stray.any() else input_ids

    def prefetch(self, images_of_samples: Iterable[tuple[Image, ...]]) -> None:
        """Starts to load what `inputs` will be asked for, in that order. Call it once a step, at most a step ahead."""
        self._loaded.announce(filter(None, images_of_samples))

    def _described(self, picture: Any) -> Image:
        data = pixels.as_png(picture)
        image = pixels.describe(data, "", "that was given")
        self._given[image.digest] = data
        return image

    def _picture(self, image: Image) -> Any:
        return pixels.load(image, self._given.get(image.digest))

    def _ids(self, text: str) -> list[int]:
        with self._calling:
            return self.processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _text(self, count: int, after: str = _AFTER) -> str:
        return _BEFORE + self.placeholder * count + after

    def _call(self, pictures: list[Any], after: str = _AFTER, **options: Any) -> Any:
        text = self._text(len(pictures), after)
        try:
            with self._calling:
                return self._for_one_call()(
                    text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt", **options
                )
        except Exception as error:  # Each processor has its own limits, such as on the ratio of the sides.
            sizes = ", ".join("{}x{}".format(*picture.size) for picture in pictures)
            raise pixels.BadImage(f"the model's processor refuses images of {sizes}: {first_line(error)}") from error

    def _for_one_call(self) -> Any:
        """A shallow copy of the processor that lets other calls go on while it works on pixels, the slow part."""
        processor = copy.copy(self.processor)
        of_pixels = processor.image_processor = copy.copy(processor.image_processor)

        def unlocked(*args: Any, **kwargs: Any) -> Any:
            del of_pixels.preprocess
            self._calling.release()
            try:
                return of_pixels.preprocess(*args, **kwargs)
            finally:
                self._calling.acquire()

        of_pixels.preprocess = unlocked
        return processor

    def _call_on_a_blank(self, after: str = _AFTER) -> Any:
        """A processor that fails here is at fault itself, and none of the data's images is."""
        try:
            return self._call([pixels.blank((224, 224))], after)
        except pixels.BadImage as fault:
            raise UserError(
                f"{type(self.processor).__name__} fails even on a blank image in a short text, so meshtune cannot "
                f"train this model on images. It says: {first_line(fault.__cause__ or fault)}"
            ) from None

    def _find_replacements(self, pictures: list[Any]) -> tuple[str, ...]:
        known = getattr(getattr(self.processor.image_processor, "valid_kwargs", None), "__annotations__", ())
        hasty = {key: value for key, value in _HASTY.items() if key in known}
        try:
            output = self._call(pictures, _AFTER, return_text_replacement_offsets=True, **hasty)
        except pixels.BadImage:  # Only the call with its own settings says whether it takes these images.
            self._call_on_a_blank()
            output = self._call(pictures, return_text_replacement_offsets=True)
        (found,) = output.get("text_replacement_offsets") or [[]]
        texts = tuple(item["replacement"] for item in found)
        first, *rest = self._text(len(pictures)).split(self.token)
        whole = first + "".join(text + after for text, after in zip(texts, rest, strict=False))
        if len(texts) != len(pictures) or self._ids(whole) != output["input_ids"][0].tolist():
            raise UserError(
                f"{type(self.processor).__name__} does more to a text than to put each image's tokens in its place, "
                "so meshtune cannot train this model on images."
            )
        return texts

    @cached_property
    def _text_values(self) -> dict[str, Tensor]:
        """The outputs that grow with the text, and what each says of a token of text."""
        short, long = (self._call_on_a_blank(after) for after in (_AFTER, f"{_AFTER} Say it again."))
        keys = [key for key, value in long.items() if key not in _TEXT_KEYS and hasattr(value, "shape")]
        keys = [key for key in keys if long[key].shape != short[key].shape]
        if odd := [key for key in keys if long[key].shape != long["input_ids"].shape]:
            raise self._not_by_token(odd[0])
        return {key: long[key][0, -1] for key in keys}

    def _load(self, images: tuple[Image, ...]) -> _Loaded:
        try:
            output = self._call([self._picture(image) for image in images])
        except pixels.BadImage as fault:
            raise UserError(f"T{str(fault)[1:].rstrip('.')}.") from None
        ids, per_token = output["input_ids"][0].tolist(), {}
        for key, of_text in self._text_values.items():
            pairs = set(zip(ids, output[key][0].tolist(), strict=True))
            per_token[key] = {token: value for token, value in pairs if value != of_text.item()}
            if len(pairs) > len(set(ids)) or not per_token[key].keys() <= self._added_tokens:
                raise self._not_by_token(key)
        commonest = max(set(ids) & self._added_tokens or ids, key=ids.count)
        tensors = {key: value for key, value in output.items() if key not in (*_TEXT_KEYS, *per_token)}
        return _Loaded(tensors, per_token, (commonest, ids.count(commonest)))

    @cached_property
    def _added_tokens(self) -> set[int]:
        with self._calling:
            added = self.processor.tokenizer.added_tokens_decoder
        return {index for index, token in added.items() if token.content.strip()}  # White space is also text's.

    def _not_by_token(self, key: str) -> UserError:
        return UserError(
            f"{type(self.processor).__name__} makes {key}, which does not follow from the token ids, "
            "so meshtune cannot train this model on images."
        )


def _no_processor() -> ImageProcessor:
    raise UserError("The model takes no images.")


class ImageSupport(NamedTuple):
    """What preparing data has to know of the model."""

    processor: Callable[[], ImageProcessor]
    """Called only once a row has an image. It raises a `UserError` if the model takes none."""
    has_tower: bool = False
    """Stock code then gives even text to the processor, so chats without an image are written as that would."""

    def with_tower(self) -> ImageSupport:
        return self._replace(has_tower=True)


TEXT_ONLY = ImageSupport(_no_processor)


def _bytes_of(loaded: _Loaded) -> int:
    parts = [part for value in loaded.tensors.values() for part in listed(value)]
    return sum(getattr(part, "nbytes", 0) for part in parts)
