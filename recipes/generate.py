"""`meshtune generate`: a run's model answers prompts or a chat, or is scored against its base."""

import gc
import json
import logging
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from meshtune.components.config.dataset import PackedSequenceConfig
from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.config.method import RowKind
from meshtune.components.config.schema import ModelConfig
from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.corpus import load_corpus
from meshtune.components.data.formats.examples import Message
from meshtune.components.data.prompts import Prompter
from meshtune.components.data.reading.rows import printable
from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.template_sources import find_chat_template
from meshtune.components.device.backends import has_bf16, own_backends
from meshtune.components.engine.engine import Engine
from meshtune.components.errors import UserError
from meshtune.components.generation.questions import Speech, evenly_spread, good_rows
from meshtune.components.generation.requests import Decoding
from meshtune.components.generation.sampler import LocalSampler
from meshtune.components.launch.process import silenced
from meshtune.components.model.balance import for_inference
from meshtune.components.model.settings import setting, without_dropout
from meshtune.components.model.source import ModelSource
from meshtune.components.parallel.mesh import Mesh, local_device
from meshtune.recipes.finished_run import base_section, created, final_template, finished_run, reading_as, weights_at

logger = logging.getLogger(__name__)

_NEW_TOKENS = 256
_TOKENS_BEYOND_A_REFERENCE = 8


class Options(NamedTuple):
    system: str | None
    max_new_tokens: int | None
    temperature: float
    base_model: str | None
    trust_remote_code: bool


class TrainedRun:
    def __init__(self, path: Path, options: Options) -> None:
        folder, config = finished_run(path)
        self._folder, self._config, self._options = folder, config, options
        if config.method.name == "reward":
            raise UserError(f"{folder.path} is a reward model, which writes no text. Use `meshtune score`.")
        moved = options.base_model if config.peft else None
        self._source = self._open(ModelConfig(**weights_at(str(folder.final)) | {"base_model": moved}))
        if self._source.tokenizer is None:
            raise UserError(f"{folder.final} has no tokenizer, so text cannot be put to it.")
        self._tokenizer = self._source.tokenizer
        self._template_setting = final_template(config)
        self._template = find_chat_template(self._template_setting, self._tokenizer, "dataset.chat_template")
        self._speech = Speech(self._source)

    def answer(self, text: str) -> None:
        prompter = self._prompter()
        ids = prompter.ids([prompter.user_turn(text)])
        _print(self._answers(self._sampler(), [ids])[0])

    def answer_file(self, path: Path, output: Path | None) -> None:
        prompts = self._prompter().read(path)
        with created(output) as file:
            answers = self._answers(self._sampler(), [prompt.ids for prompt in prompts])
            for prompt, answer in zip(prompts, answers, strict=True):
                print(json.dumps({"prompt": prompt.text, "answer": answer}, ensure_ascii=False), file=file)

    def chat(self) -> None:
        prompter, sampler = self._prompter(), self._sampler()
        how = "/new forgets the earlier turns" if prompter.can_chat else "With no chat template, each stands alone"
        logger.info("Type a message. %s. Ctrl-D ends.", how)
        turns: list[Message] = []
        with suppress(EOFError):
            while True:
                text = input("> " if sys.stdin.isatty() else "")
                if text.strip() == "/new" or not prompter.can_chat:
                    turns = []
                if text.strip() not in ("", "/new"):
                    asked = [*turns, prompter.user_turn(text)]
                    (answer,) = self._answers(sampler, [prompter.ids(asked)])
                    _print(answer)
                    turns = [*asked, {"role": "assistant", "content": answer}] if answer else turns

    def evaluate(self, path: str | None, limit: int | None, output: Path | None) -> None:
        """Exact match on each sample's last reply. Both models get the same tokens, and stop at the same ones."""
        cases = [question for question in map(self._speech.question, self._samples(path, limit)) if len(question.ids)]
        if not cases or any(question.reference is None for question in cases):
            raise UserError("--evaluate needs rows with a prompt and a reply, but these are whole texts or prompts.")
        prompts, replies = [case.ids.tolist() for case in cases], [case.reference or "" for case in cases]
        limits = [len(self._tokenizer.tokenize(reply)) + _TOKENS_BEYOND_A_REFERENCE for reply in replies]
        columns = {"origin": [case.origin for case in cases], "reference": [reply.strip() for reply in replies]}
        base = self._base() if self._config.model.config is None else None
        if base is None:
            logger.info("This run started from random weights, so there is no base model to compare with.")
        with created(output) as file:
            for name in ("tuned", "base") if base else ("tuned",):
                columns[name] = self._answers(self._sampler(base if name == "base" else None), prompts, limits)
                gc.collect()  # One model is in memory at a time.
                right = sum(a == b for a, b in zip(columns[name], columns["reference"], strict=True))
                print(f"{name:5}  exact match {right / len(cases):6.1%}  ({right:,} of {len(cases):,})", flush=True)
            for row in zip(*columns.values(), strict=True) if output else ():
                print(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False), file=file)

    def _samples(self, path: str | None, limit: int | None) -> list[Sample]:
        """Of the file at `path`, read as the training data was, or of the validation data. Only good replies."""
        config, same = self._config, {"chat_template": self._template_setting}
        if self._options.system is not None:
            same["system"] = self._options.system.replace("{", "{{").replace("}", "}}")
        kind = RowKind.of(config.method)
        scored = same | {"train_on": "replies" if kind.pairs else "last_reply", "weight": None, "validation_share": 0}
        load = partial(
            load_corpus, tokenizer=self._tokenizer, vocab_size=self._source.vocab_size, seed=config.seed, kind=kind
        )
        if path:
            parts = load([reading_as(config.datasets[0], path, scored)], [], PackedSequenceConfig()).train
        elif config.validation_datasets or any(dataset.validation_share for dataset in config.datasets):
            train = [dataset.model_copy(update=same) for dataset in config.datasets]
            validation = [dataset.model_copy(update=scored) for dataset in config.validation_datasets]
            parts = load(train, validation, config.packed_sequence).validation or ()
        else:
            raise UserError("--evaluate: this run has no validation data. Name a file, as in --evaluate test.csv.")
        return [part.store[index] for part, index in evenly_spread(good_rows(parts, kind), limit)]

    @own_backends()
    def _answers(self, sampler: LocalSampler, prompts: Sequence[list[int]], limits: Sequence[int] = ()) -> list[str]:
        if self._options.max_new_tokens or not limits:
            limits = [self._options.max_new_tokens or _NEW_TOKENS] * len(prompts)
        speech, seed = self._speech, secrets.randbits(32)
        pairs = enumerate(zip(prompts, limits, strict=True))
        requests = [speech.request(np.array(ids, np.int64), limit, (seed, row)) for row, (ids, limit) in pairs]
        replies = sampler.replies(requests, Decoding(speech.stop_ids, self._options.temperature))
        return [speech.text(reply.said, skip_special_tokens=False).strip() for reply in replies]

    def _prompter(self) -> Prompter:
        dataset, kind = self._config.datasets[0], RowKind.of(self._config.method)
        return Prompter(dataset, self._tokenizer, self._template, self._options.system, kind)

    def _sampler(self, other: ModelSource | None = None) -> LocalSampler:
        return LocalSampler(frozen_on_one_device(other or self._source).replica, shows_progress=True)

    def _base(self) -> ModelSource:
        section = base_section(self._folder, self._config, self._options.base_model)
        return self._open(section.model_copy(update={"tokenizer": str(self._folder.final)}))

    def _open(self, section: ModelConfig) -> ModelSource:
        try:
            return ModelSource.open(section.model_copy(update={"trust_remote_code": self._options.trust_remote_code}))
        except UserError as error:
            cause = str(error).partition(" Name it in model.base_model")[0]
            raise UserError(f"{cause} If the base model has moved, name it with --base-model.") from None


@own_backends()
def frozen_on_one_device(source: ModelSource) -> Engine:
    device, config = local_device(), for_inference(without_dropout(source.config))
    dtype = torch.bfloat16 if device.type == "cuda" and has_bf16() else torch.float32
    longest = setting(config.get_text_config(), "max_position_embeddings") or 1
    with silenced():  # The choice of a path is explained in terms of training. The sampler says what it means here.
        layout = Mesh(device), DistributedConfig(), BatchSplitter()
        engine = Engine(replace(source, config=config), *layout, dtype, longest, False, None, None)
    engine.load_initial_weights(seed=0)
    return engine


def _print(answer: str) -> None:
    print("\n".join("\t".join(map(printable, line.split("\t"))) for line in answer.split("\n")), flush=True)
