"""`meshtune generate`: a run's model answers prompts or a chat, or is scored against its base."""

import gc
import json
import logging
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig, literal
from meshtune.components.config.method import RowKind
from meshtune.components.data.formats.examples import Message
from meshtune.components.data.prompts import Prompt, Prompter, read_tools
from meshtune.components.data.reading.rows import printable
from meshtune.components.data.sample import Sample
from meshtune.components.device.backends import own_backends
from meshtune.components.errors import UserError
from meshtune.components.generation.metrics import exact_match
from meshtune.components.generation.questions import Speech, evenly_spread, rows_to_ask
from meshtune.components.generation.requests import Decoding
from meshtune.components.generation.sampler import LocalSampler
from meshtune.components.model.source import ModelSource
from meshtune.recipes.export import as_folder
from meshtune.recipes.finished_run import (
    TrainedModel,
    corpus_loader,
    created,
    final_template,
    frozen_on_one_device,
    open_source,
    prompter_of,
    reading_as,
)

logger = logging.getLogger(__name__)

_NEW_TOKENS = 256
_TOKENS_BEYOND_A_REFERENCE = 8


class Options(NamedTuple):
    system: str | None = None
    max_new_tokens: int | None = None
    temperature: float = 0
    base_model: str | None = None
    trust_remote_code: bool = False
    tools: Path | None = None
    chat_template_kwargs: dict[str, Any] | None = None


@contextmanager
def trained_run(path: Path, options: Options) -> Iterator["TrainedRun"]:
    trained = TrainedModel.open(path)
    if trained.config.method.name == "reward":
        raise UserError(f"{path} is a reward model, which writes no text. Use `meshtune score`.")
    with as_folder(trained, options.base_model, options.trust_remote_code) as folder:
        yield TrainedRun(trained, folder, options)


class TrainedRun:
    def __init__(self, trained: TrainedModel, folder: Path, options: Options) -> None:
        """`folder` holds the stock files of `trained`."""
        self._trained, self._folder, self._config, self._options = trained, folder, trained.config, options
        self._template_options = options.chat_template_kwargs or {}
        if options.tools:
            self._template_options = self._template_options | {"tools": read_tools(options.tools)}
        self._source = trained.source(folder, options.base_model, options.trust_remote_code)
        if self._source.tokenizer is None:
            raise UserError(f"{trained.path} has no tokenizer, so text cannot be put to it.")
        self._tokenizer = self._source.tokenizer
        self._speech = Speech(self._source)

    def answer(self, text: str, images: Sequence[str] = ()) -> None:
        prompter = self._prompter()
        prompt = prompter.prompt([prompter.user_turn(text, images)])
        _print(self._answers(self._sampler(bool(images)), [prompt])[0])

    def answer_file(self, path: Path, output: Path | None) -> None:
        prompts = self._prompter().read(path)
        with created(output) as file:
            answers = self._answers(self._sampler(any(prompt.images for prompt in prompts)), prompts)
            for prompt, answer in zip(prompts, answers, strict=True):
                print(json.dumps({"prompt": prompt.text, "answer": answer}, ensure_ascii=False), file=file)

    def chat(self, images: Sequence[str] = ()) -> None:
        prompter, sampler = self._prompter(), self._sampler(bool(images))
        how = "/new forgets the earlier turns" if prompter.can_chat else "With no chat template, each stands alone"
        logger.info("Type a message. %s. Ctrl-D ends.", how)
        turns: list[Message] = []
        with suppress(EOFError):
            while True:
                text = input("> " if sys.stdin.isatty() else "")
                if text.strip() == "/new" or not prompter.can_chat:
                    turns = []
                if text.strip() not in ("", "/new"):
                    asked = [*turns, prompter.user_turn(text, () if turns else images)]
                    (answer,) = self._answers(sampler, [prompter.prompt(asked)])
                    _print(answer)
                    turns = [*asked, {"role": "assistant", "content": answer}] if answer else turns

    def evaluate(self, path: str | None, limit: int | None, output: Path | None) -> None:
        """Exact match on each sample's last reply. Both models get the same tokens, and stop at the same ones."""
        cases = list(map(self._speech.question, self._samples(path, limit)))
        if not cases or any(question.reference is None for question in cases):
            raise UserError(
                "--evaluate needs rows with a prompt and a reply, but these are whole texts or prompts, "
                "or are cut at dataset.max_length."
            )
        prompts = [Prompt("", case.ids.tolist(), case.images) for case in cases]
        replies, has_images = [case.reference or "" for case in cases], any(case.images for case in cases)
        limits = [len(self._tokenizer.tokenize(reply)) + _TOKENS_BEYOND_A_REFERENCE for reply in replies]
        columns = {"origin": [case.origin for case in cases], "reference": [reply.strip() for reply in replies]}
        base = self._base() if self._config.model.config is None else None
        if base is None:
            logger.info("This run started from random weights, so there is no base model to compare with.")
        with created(output) as file:
            for name in ("tuned", "base") if base else ("tuned",):
                columns[name] = self._answers(
                    self._sampler(has_images, base if name == "base" else None), prompts, limits
                )
                gc.collect()  # One model is in memory at a time.
                right = sum(map(exact_match, columns[name], replies))
                print(f"{name:5}  exact match {right / len(cases):6.1%}  ({right:,} of {len(cases):,})", flush=True)
            for row in zip(*columns.values(), strict=True) if output else ():
                print(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False), file=file)

    def _samples(self, path: str | None, limit: int | None) -> list[Sample]:
        """Of the file at `path`, read as the training data was, or of the validation data. Only good replies."""
        config, same = self._config, {"chat_template": final_template(self._config)}
        if self._options.system is not None:
            same["system"] = literal(self._options.system)
        kind = RowKind.of(config.method)
        scored = same | {"train_on": "replies" if kind.pairs else "last_reply", "weight": None, "validation_share": 0}
        load = corpus_loader(self._source, kind, config.seed)

        def changed(dataset: DatasetConfig, keys: dict[str, Any]) -> DatasetConfig:
            options = dataset.chat_template_kwargs | self._template_options
            return dataset.model_copy(update=keys | {"chat_template_kwargs": options})

        if path:
            parts = load([reading_as(changed(config.datasets[0], scored), path, {})], [], PackedSequenceConfig()).train
        elif config.has_validation_data:
            train = [changed(dataset, same) for dataset in config.datasets]
            validation = [changed(dataset, scored) for dataset in config.validation_datasets]
            parts = load(train, validation, config.packed_sequence).validation or ()
        else:
            raise UserError("--evaluate: this run has no validation data. Name a file, as in --evaluate test.csv.")
        return [part.store[index] for part, index in evenly_spread(rows_to_ask(parts, kind), limit)]

    @own_backends()
    def _answers(self, sampler: LocalSampler, prompts: Sequence[Prompt], limits: Sequence[int] = ()) -> list[str]:
        if self._options.max_new_tokens or not limits:
            limits = [self._options.max_new_tokens or _NEW_TOKENS] * len(prompts)
        speech, seed = self._speech, secrets.randbits(32)
        pairs = enumerate(zip(prompts, limits, strict=True))
        requests = [
            speech.request(np.array(one.ids, np.int64), limit, (seed, row), one.images) for row, (one, limit) in pairs
        ]
        replies = sampler.replies(requests, Decoding(speech.stop_ids, self._options.temperature))
        return [speech.text(reply.said, skip_special_tokens=False).strip() for reply in replies]

    def _prompter(self) -> Prompter:
        support = self._source.image_support
        return prompter_of(self._config, self._tokenizer, self._options.system, self._template_options, support)

    def _sampler(self, has_images: bool, other: ModelSource | None = None) -> LocalSampler:
        source = other or self._source
        engine = frozen_on_one_device(source.for_images() if has_images else source)
        return LocalSampler(engine.replica, shows_progress=True)

    def _base(self) -> ModelSource:
        section = self._trained.base_section(self._options.base_model)
        section = section.model_copy(update={"tokenizer": str(self._folder)})
        try:
            return open_source(section, self._options.trust_remote_code)
        except UserError as error:
            hint = " If it has moved, name it with --base-model." * str(error).startswith("cannot load")
            raise UserError(f"The base model: {error}{hint}") from None


def _print(answer: str) -> None:
    print("\n".join("\t".join(map(printable, line.split("\t"))) for line in answer.split("\n")), flush=True)
