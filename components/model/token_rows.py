"""peft's `trainable_token_indices`: which rows of the embedding and the head an adapter trains, and their keys."""

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from meshtune.components.errors import UserError
from meshtune.components.model.patching.token_rows import TOKEN_ROWS, replace_rows
from meshtune.components.model.structure import token_tables

SETTING = "trainable_token_indices"
Indices = list[int] | dict[str, list[int]]
"""The embedding's rows, which a tied head shares. Or each module's, by the end of its name."""

_IN_PEFT = "token_adapter.trainable_tokens_delta"
MERGE_ELSEWHERE = "Merge the adapter with peft's merge_and_unload, and name the merged model."


def tokens_in(indices: Indices | None) -> set[int]:
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices or ())


def is_well_formed(indices: Any) -> bool:
    return all(
        isinstance(one, list) and all(type(token) is int and token >= 0 for token in one) and len({*one}) == len(one)
        for one in (indices.values() if isinstance(indices, dict) else [indices])
    )


def add_token_rows(model: nn.Module, indices: Indices, frozen: Collection[str]) -> None:
    """`frozen` names the tables that have no other kind of adapter."""
    tables = token_tables(model)
    embedding, *head = tables
    by_table: dict[str, list[int]] = {}
    for ending, tokens in (indices if isinstance(indices, dict) else {embedding: indices}).items():
        if not (names := [name for name in frozen if f".{name}".endswith(f".{ending}")]):
            raise UserError(
                f"peft: {SETTING} names '{ending}', which is no frozen embedding or head. {MERGE_ELSEWHERE}"
            )
        by_table |= dict.fromkeys(names, tokens)
    is_tied = any(tables[name].weight is tables[embedding].weight for name in head if name in frozen)
    if is_tied and by_table.setdefault(head[0], by_table.get(embedding, [])) != by_table.get(embedding):
        raise UserError(f"peft: {SETTING} gives a tied embedding and head different rows. {MERGE_ELSEWHERE}")
    made: dict[Tensor, nn.Parameter] = {}
    for name, tokens in by_table.items():
        table = tables[name].get_parameter("weight")
        if tokens:
            replace_rows(tables[name], tokens, made.setdefault(table, nn.Parameter(table.detach()[tokens])))


def are_token_rows(name: str) -> bool:
    return name.endswith(f".{TOKEN_ROWS}")


def as_peft_stores(name: str) -> str:
    return name.replace(TOKEN_ROWS, _IN_PEFT)


def split_off(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes all of peft's token layers out of an adapter's tensors, and returns what we use under our names.

    After a resize, peft also stores the whole table and a record of the rows that it replaced.
    """
    found = {
        key.removeprefix("base_model.model."): tensors.pop(key) for key in list(tensors) if ".token_adapter." in key
    }
    return {
        re.sub(rf"{_IN_PEFT}.*", TOKEN_ROWS, key).replace(".token_adapter.base_layer", ""): tensor
        for key, tensor in found.items()
        if "trainable_tokens_original" not in key
    }
