"""Tokens that a model's files do not have: in its tokenizer, in its config, and as rows of its weights."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from tokenizers import AddedToken
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from meshtune.components.config.schema import ModelConfig
from meshtune.components.data.tokenizing.encoder import NEW_TOKENS
from meshtune.components.errors import UserError

_ROWS_AT_A_TIME = 4096


def token_count(tokenizer: PreTrainedTokenizerBase | None) -> int:
    """The rows that it needs. `len` would be fewer where its ids have gaps."""
    return 1 + max(tokenizer.get_vocab().values(), default=-1) if tokenizer is not None else 0


def edit_tokenizer(tokenizer: PreTrainedTokenizerBase | None, section: ModelConfig) -> dict[str, Any]:
    """In place. Returns the settings that its tokenizer_config.json has to get."""
    roles = {key: token for key in ("eos_token", "pad_token") if (token := getattr(section, key))}
    if not (roles or section.new_tokens):
        return {}
    if tokenizer is None:
        key = next(iter(roles), "new_tokens")
        raise UserError(f"model.{key} needs a tokenizer, and the model has none. Set model.tokenizer.")
    known = tokenizer.get_vocab()
    for key, token in roles.items():
        if token not in known and token not in section.new_tokens:
            raise UserError(
                f"model.{key}: the tokenizer has no token {token!r}. To add it, list it in model.new_tokens."
            )
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    for token in section.new_tokens:
        if token in known and token not in added:
            raise UserError(
                f"model.new_tokens: {token!r} is an ordinary token already, and as a special one it would be cut out "
                f"of longer words. Leave it out, or spell it as '<{token}>'."
            )
    # A role's token is added too, because loading the export would do that.
    missing = [token for token in dict.fromkeys([*section.new_tokens, *roles.values()]) if token not in added]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in missing], special_tokens=True)
    for key, token in roles.items():
        setattr(tokenizer, key, token)
    if not section.new_tokens:
        return roles
    tokenizer.init_kwargs[NEW_TOKENS] = sorted({*tokenizer.init_kwargs.get(NEW_TOKENS, ()), *section.new_tokens})
    return roles | {NEW_TOKENS: tokenizer.init_kwargs[NEW_TOKENS]}


def with_vocab_size(config: PreTrainedConfig, size: int) -> PreTrainedConfig:
    """Some models have a second table of tokens, or repeat the size outside their text config."""
    config, before = copy.deepcopy(config), config.get_text_config().vocab_size
    for owner in (config, config.get_text_config()):
        for name, value in list(vars(owner).items()):
            if "vocab_size" in name and type(value) is int and value == before:
                setattr(owner, name, size)
    config.get_text_config().vocab_size = size
    return config


def with_new_rows(
    stored: Iterable[tuple[str, Tensor]], shapes: Mapping[str, torch.Size], tables: Collection[str], rows: range
) -> Iterator[tuple[str, Tensor]]:
    """Each of `rows` starts at the mean of those before them, where it takes next to no probability from the others.

    `tables` names the embedding and the head, whose spare rows are set too. Any other weight, such as the head's bias,
    only grows: an adapter could not carry more.
    """
    for name, tensor in stored:
        if name not in tables and tensor.shape == shapes[name]:
            yield name, tensor
            continue
        if shapes[name] not in (tensor.shape, (rows.stop, *tensor.shape[1:])):
            raise UserError(f"model: {name} has no plain row for each token, so this model cannot take new tokens.")
        whole, first = torch.empty(shapes[name]), rows.start if name in tables else len(tensor)
        whole[: len(tensor)] = tensor
        # In fp64, so that no rank's number of threads shows in the result.
        whole[first : rows.stop] = sum(part.double().sum(0) for part in tensor[:first].split(_ROWS_AT_A_TIME)) / first
        yield name, whole


def untrained_rows(table: Tensor, candidates: Collection[int], limit: float = 0.05) -> set[int]:
    """Those that the model cannot tell from another row, from zero or from the mean.

    Tokens that never occur all get the same updates, and so end up on top of each other. `limit` is a share of the
    usual row's distance from the mean.
    """
    ids, parts = torch.tensor(sorted(candidates), dtype=torch.int64), table.split(_ROWS_AT_A_TIME)
    rows, mean = table[ids].double(), torch.stack([part.double().sum(0) for part in parts]).sum(0) / len(table)
    nearest, spreads = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1)), []
    for index, part in enumerate(parts):
        is_itself = ids[:, None] == index * _ROWS_AT_A_TIME + torch.arange(len(part))
        nearest = nearest.minimum(torch.cdist(rows, part.double()).masked_fill(is_itself, math.inf).amin(1))
        spreads.append((part - mean).norm(dim=1))
    return set(ids[nearest <= limit * torch.cat(spreads).median()].tolist())
