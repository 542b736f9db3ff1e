"""What a run's data means for the vocabulary: how many rows the model has, and which of them LoRA trains."""

import logging
from collections.abc import Collection

from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.config.schema import Config, PeftConfig
from meshtune.components.data.corpus import Corpus
from meshtune.components.errors import UserError
from meshtune.components.launch.process import silenced
from meshtune.components.model import lora
from meshtune.components.model.build import build_empty
from meshtune.components.model.new_tokens import token_count, untrained_rows
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import blocks, tied_names, token_tables
from meshtune.components.model.token_rows import SETTING, Indices, tokens_in
from meshtune.components.model.weights import initial_weights
from meshtune.recipes.printing import first_few

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 8


def with_the_datas_tokens(
    config: Config, source: ModelSource, corpus: Corpus, earlier: Manifest | None = None, has_weights: bool = True
) -> tuple[Config, ModelSource]:
    """A run that goes on from `earlier` keeps what that chose. Without `has_weights`, none are downloaded or read."""
    if earlier and earlier.vocab_size:
        source = source.resized(max(source.vocab_size, earlier.vocab_size))
    elif earlier and not source.adapter:  # From a release in which no model grew.
        source = source.without_new_rows()
    # Some models' own tokenizers have more tokens than they have rows. That matters only if the data has one.
    if max(part.store.largest_token for part in corpus.parts) >= source.vocab_size:
        source = source.resized(token_count(source.tokenizer))
    _say_what_is_new(config, source)
    if config.peft is None:
        return config, source
    if earlier and not source.adapter:
        tokens = tokens_in((earlier.adapter_settings or {}).get(SETTING)) & set(range(source.vocab_size))
        indices = _indices(config.peft, source, tokens) if tokens else None
    else:
        indices = _choose_rows(config, config.peft, source, corpus, has_weights)
    if indices:
        peft = lora.Lora(**config.peft.model_dump(), others={SETTING: indices})
        config = config.model_copy(update={"peft": peft})
    return config, source


def warn_of_frozen_rows(source: ModelSource, peft: PeftConfig | None, trained: Collection[str]) -> None:
    """New rows all start alike, so only training tells them apart."""
    if not (new := _without_a_row(source)):
        return
    model = build_empty(source, peft)  # A pipeline rank's own has lost its ties.
    for table, skill in zip(token_tables(model), ("what {} mean", "to write {}"), strict=False):
        is_trained = any(name.startswith(f"{table}.") and name != f"{table}.bias" for name in trained)
        if not is_trained and f"{table}.weight" not in tied_names(model):
            logger.warning("%s is frozen, so the model cannot learn %s.", table, skill.format(_listed(source, new)))


def _say_what_is_new(config: Config, source: ModelSource) -> None:
    if not (new := _without_a_row(source)):
        return
    is_asked_for = set(_names(source, new)) <= set(config.model.new_tokens)
    grows = source.vocab_size > source.stored_rows
    logger.log(
        logging.INFO if is_asked_for else logging.WARNING,
        "The model has never seen %s, whose rows start at the mean of the others. %s",
        _listed(source, new),
        f"Its vocabulary grows from {source.stored_rows:,} to {source.vocab_size:,}."
        if grows
        else "It has spare rows.",
    )


def _without_a_row(source: ModelSource) -> list[int]:
    """The new tokens, but for those that came with the adapter."""
    return [token for token in source.new_rows if not source.adapter or token >= source.adapter_rows]


def _choose_rows(
    config: Config, peft: PeftConfig, source: ModelSource, corpus: Corpus, has_weights: bool
) -> Indices | None:
    new = set(_without_a_row(source))
    listed = {source.vocabulary[token] for token in config.model.new_tokens} - new
    untrained = _untrained(source, corpus, config.seed, has_weights) - new - listed
    if not (tokens := new | listed | untrained):
        return None
    try:
        indices = _indices(peft, source, tokens)
    except UserError as error:
        if new:
            raise
        logger.warning("The model may never learn to write %s. %s", _listed(source, tokens), error)
        return None
    if indices and untrained and not peft.train_unseen_tokens:
        logger.warning(
            "The model was not trained on %s, and with peft.train_unseen_tokens=false it may never learn to write "
            "them, or to stop.",
            _listed(source, untrained),
        )
        return _indices(peft, source, new | listed) if new | listed else None
    if indices and untrained:
        logger.warning(
            "The data has %s, which the model was not trained on. With frozen rows it would not learn to write them, "
            "or to stop, so these rows train with the adapter. peft.train_unseen_tokens=false leaves them frozen.",
            _listed(source, untrained),
        )
    if indices and new | listed:
        logger.info("The rows of %s train with the adapter.", _listed(source, new | listed))
    return indices


def _indices(peft: PeftConfig, source: ModelSource, tokens: set[int]) -> Indices | None:
    """peft's setting that trains these rows. None if the adapter does that already."""
    stock, model = build_empty(source), build_empty(source, peft)
    tables, frozen = token_tables(stock), lora.frozen_tables(model, peft)
    in_full = [name for name in tables if lora.is_trained_in_full(model, peft, f"{name}.weight")]
    if len(in_full) == len(tables) or (isinstance(peft, lora.Lora) and tokens <= tokens_in(peft.others.get(SETTING))):
        return None
    if source.adapter:
        raise UserError(
            f"peft: {source.adapter} keeps its structure, in which the rows of {_listed(source, tokens)} are frozen. "
            "`meshtune export --merge` it, and start from that."
        )
    is_tied = any(f"{name}.weight" in tied_names(stock) for name in tables)
    if len(frozen) + len(in_full) < len(tables) or (is_tied and in_full):
        names = " and ".join(name.rpartition(".")[2] for name in tables)
        raise UserError(
            f"peft: the rows of {_listed(source, tokens)} cannot train beside another change to {names}. Take these "
            "modules out of peft.target_modules, and name all or none of them in peft.modules_to_save."
        )
    return sorted(tokens) if is_tied else dict.fromkeys(frozen, sorted(tokens))


def _untrained(source: ModelSource, corpus: Corpus, seed: int, has_weights: bool) -> set[int]:
    """The added tokens in the training data that the model shows no sign of knowing."""
    if (tokenizer := source.tokenizer) is None or source.weights is None:
        return set()
    added = {index: one.content for index, one in tokenizer.added_tokens_decoder.items() if index < source.vocab_size}
    read, written = (
        added.keys() & {*corpus.stop_token_ids}.union(*(part.store.distinct(column) for part in corpus.train))
        for column in ("input_ids", "labels")
    )
    # By their history: the markers of a template that is not the model's own, and tokens of another tokenizer.
    own = source.own_tokenizer() or tokenizer
    ends, known = (own.bos_token, own.eos_token), own.get_vocab()
    markers = {token for token in read if added[token] in (corpus.chat_template or "") and added[token] not in ends}
    found = {token for token in markers if added[token] not in str(own.chat_template)}
    found |= {token for token in read if added[token] not in known}
    if not (has_weights and read):
        return found

    # By their weights. Only a token that the model has to write decides, because a tuned model gets by with a marker
    # whose rows it hardly changed. A reward model writes none.
    model = build_empty(source)
    names, ties = [f"{name}.weight" for name in token_tables(model)], tied_names(model)
    names = [ties.get(name, name) for name in names]
    with silenced():  # Loading says it all again.
        tables = {name: tensor for name, tensor in initial_weights(source, seed, blocks(model)) if name in names}
    blank = {name: untrained_rows(table, read) for name, table in tables.items()}
    if found or source.has_scalar_head or written & blank.get(names[-1], set()):
        found = found.union(*blank.values())
    return found


def _names(source: ModelSource, tokens: Collection[int]) -> list[str]:
    names = {index: token for token, index in source.vocabulary.items()}
    return [names.get(token, f"token {token}") for token in sorted(tokens)]


def _listed(source: ModelSource, tokens: Collection[int]) -> str:
    return first_few(list(map(repr, _names(source, tokens))), _NAMES_SHOWN)
