"""Images in a micro-batch.

Each sample's images go through the stock model's own forward, which is stopped where it enters the decoder. What it
hands over there is all that the decoder learns of them: features, and for some models positions (M-RoPE), a mask
(bidirectional blocks) or more features for later layers (DeepStack). Those are laid out as the tokens are.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.images import ImageProcessor
from meshtune.components.data.sample import Image
from meshtune.components.device.collectives import own_part
from meshtune.components.model.encodings import Encodings
from meshtune.components.model.forward_context import ForwardContext, on_device
from meshtune.components.model.patching.wrappers import replaced
from meshtune.components.model.structure import UnsupportedModelError
from meshtune.components.model.tower import decoder_name, tower_parts, tower_weights

# What stands for the embedding of text while images are encoded. No feature has this value, and bf16 holds it exactly.
_TEXT = -(2.0**100)


class _Entry(NamedTuple):
    """What one sample hands to the decoder."""

    is_feature: NDArray[np.bool_]
    features: list[Tensor]
    """A row for each such token: for the embeddings, and then for each layer that DeepStack adds to."""
    positions: NDArray[np.int64] | None
    """[axes, tokens], under M-RoPE."""
    lookahead: dict[bool, NDArray[np.int64]]
    """How many later tokens each token sees, in layers with a sliding window and in those without."""


class _Entered(Exception):
    pass


def model_inputs(
    processor: ImageProcessor,
    input_ids: NDArray[np.int64],
    images: tuple[Image, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Any]:
    """What the stock model takes beside one sample's tokens."""
    inputs = processor.inputs(input_ids, images) if images else {}
    return tree_map_only(Tensor, lambda one: one.to(device, dtype if one.is_floating_point() else None), inputs)


class Vision:
    def __init__(self, model: Any, processor: ImageProcessor, device: torch.device) -> None:
        self.processor, self._model, self._device = processor, model, device
        self.parts = tower_parts(model)
        self._decoder, self._weights = model.get_submodule(decoder_name(model)), tower_weights(model)
        self._signature = inspect.signature(self._decoder.forward)
        self.encodings = Encodings(model)
        self._is_features_only = False

    def inputs(self, input_ids: NDArray[np.int64], images: tuple[Image, ...]) -> dict[str, Any]:
        # A sharder gathers these for the whole pass, in the dtype that it computes in.
        weights = chain(map(self._model.get_parameter, self._weights), self._model.parameters())
        dtype = next(weight.dtype for weight in weights if weight.is_floating_point())
        return model_inputs(self.processor, input_ids, images, dtype, self._device)

    def run(
        self, forward: Callable[..., Any], batch: MicroBatch, context: ForwardContext, is_flat: bool, embeds: bool
    ) -> Any:
        """`embeds` is false on a pipeline stage that starts from the hidden states of another."""
        with self.encodings.of_a_micro_batch(), ExitStack() as hooks:
            if batch.pictured and not is_flat:
                (sample,) = batch.pictured
                hooks.enter_context(self.encodings.once(sample.images))
                shown = self.processor.without_strays(batch.input_ids, sample.images)
                forward = partial(forward, **self.inputs(shown, sample.images))
                if shown is not batch.input_ids:
                    real, shown_ids = (on_device(ids, self._device)[None] for ids in (batch.input_ids, shown))
                    look_up = lambda _, given: (given[0].where(real == shown_ids, real),)  # noqa: E731
                    embedding = self._model.get_input_embeddings()
                    hooks.enter_context(embedding.register_forward_pre_hook(look_up, prepend=True))
                    forward = partial(forward, input_ids=shown_ids)
            elif batch.pictured and (embeds or not self._is_features_only):
                change = self._laid_out(batch, context)
                hooks.enter_context(self._decoder.register_forward_pre_hook(change, with_kwargs=True))
            if embeds:
                embedding = self._model.get_input_embeddings()
                hooks.enter_context(embedding.register_forward_hook(lambda _, __, output: self.anchored(output)))
            return forward()

    def anchored(self, states: Tensor) -> Tensor:
        """Plus a zero that depends on the tower, so that a rank with no image has the same backward pass as any."""
        weights = map(self._model.get_parameter, self._weights) if torch.is_grad_enabled() else ()
        local = [own_part(one) for one in weights if one.requires_grad]
        if not local:
            return states
        return states + torch.cat([weight.flatten()[:0] for weight in local]).sum().to(states.dtype)

    def _laid_out(self, batch: MicroBatch, context: ForwardContext) -> Callable[..., Any]:
        """The hook that gives the decoder the images of this rank's tokens."""
        total, own = context.starts[-1], context.own_tokens
        place = np.full(total, -1)
        place[own] = np.arange(len(own))
        is_waiting, positions = place >= 0, None
        tokens, features = [], []
        # One token of text shows where the positions go on.
        samples = [(input_ids[: images[-1].stop + 1], images, path) for input_ids, images, path in batch.pictured]
        self.encodings.encode_side_by_side(
            {images: partial(self._given_to_the_decoder, input_ids, images) for input_ids, images, _ in samples}
        )
        for input_ids, images, path in samples:
            if not is_waiting[path[images[0].start :]].any():
                continue
            entry = self._entry(input_ids, images)
            head = path[: len(entry.is_feature)]
            is_feature = entry.is_feature[: len(head)]
            rows = np.flatnonzero(is_waiting[head[is_feature]])
            tokens.append(place[head[is_feature][rows]])
            features.append([of_layer[on_device(rows, self._device)] for of_layer in entry.features])
            if entry.positions is not None:
                positions = np.tile(context.positions, (len(entry.positions), 1)) if positions is None else positions
                later = entry.positions[:, -1:] + 1 + np.arange(len(path))
                positions[:, path] = np.hstack([entry.positions, later])[:, : len(path)]
                context.position_shifts = positions[-1] - context.positions
            for is_windowed, ahead in entry.lookahead.items():
                context.lookahead.setdefault(is_windowed, np.zeros(total, np.int64))[head] = ahead[: len(head)]
            self._is_features_only = len(entry.features) == 1 and entry.positions is None and not entry.lookahead
            is_waiting[path] = False

        def change(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if not tokens:
                return None
            given, order = self._by_name(args, kwargs), np.concatenate(tokens)
            if (embeddings := given.get("inputs_embeds")) is None:
                embeddings = self._model.get_input_embeddings()(given.pop("input_ids"))
            indices, sorter = on_device(np.sort(order), self._device), on_device(order.argsort(), self._device)
            first, *deeper = (torch.cat(pieces)[sorter].to(embeddings.dtype) for pieces in zip(*features, strict=True))
            given["inputs_embeds"] = embeddings.index_copy(1, indices, first[None])
            if deeper:
                given["visual_pos_masks"] = on_device(np.isin(np.arange(len(own)), order), self._device)[None]
                given["deepstack_visual_embeds"] = deeper
            if positions is not None:
                given["position_ids"] = on_device(positions[:, None, own], self._device)
            return (), given

        return change

    def _entry(self, input_ids: NDArray[np.int64], images: tuple[Image, ...]) -> _Entry:
        with self.encodings.once(images):
            given = self._given_to_the_decoder(input_ids, images)
        if not isinstance(embeddings := given.get("inputs_embeds"), Tensor) or embeddings.shape[1] != len(input_ids):
            raise UnsupportedModelError("the model's decoder does not take images as the embeddings of their tokens")
        is_feature = (embeddings[0, :, 0] != _TEXT).cpu().numpy()
        features = [embeddings[0, on_device(np.flatnonzero(is_feature), self._device)]]
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        masks = mask if isinstance(mask, Mapping) else {"full_attention": mask, "sliding_attention": mask}
        lookahead = {"sliding" in kind: _lookahead(one) for kind, one in masks.items() if one is not None}
        return _Entry(
            is_feature,
            [*features, *(given.get("deepstack_visual_embeds") or ())],
            positions[:, 0].cpu().numpy() if positions is not None and positions.ndim == 3 else None,
            {is_windowed: ahead for is_windowed, ahead in lookahead.items() if ahead.any()},
        )

    def _given_to_the_decoder(self, input_ids: NDArray[np.int64], images: tuple[Image, ...]) -> dict[str, Any]:
        given: dict[str, Any] = {}
        inputs, config = self.inputs(input_ids, images), self._decoder.config
        embedding = self._model.get_input_embeddings()
        like = next(value for value in inputs.values() if isinstance(value, Tensor) and value.is_floating_point())

        def stop(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            given.update(self._by_name(args, kwargs))
            raise _Entered

        with ExitStack() as undo:
            undo.enter_context(self._decoder.register_forward_pre_hook(stop, with_kwargs=True))
            # The real embedding may be cut over ranks, or lie on another. Our attention would be given no mask.
            lookup = lambda ids: like.new_full((*ids.shape, config.hidden_size), _TEXT)  # noqa: E731
            undo.enter_context(replaced(embedding, "forward", lookup))
            undo.enter_context(replaced(config, "_attn_implementation_internal", "sdpa"))
            try:
                self._model(input_ids=on_device(input_ids, self._device)[None], use_cache=False, **inputs)
            except _Entered:
                return given
        raise UnsupportedModelError("the model does not call its decoder")

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._signature.parameters, args, strict=False)) | kwargs


def _lookahead(mask: Tensor) -> NDArray[np.int64]:
    if mask.ndim != 4 or mask.dtype != torch.bool:
        raise UnsupportedModelError("the model's attention has a mask of its own")
    return mask[0, 0].triu(1).sum(1).cpu().numpy()
