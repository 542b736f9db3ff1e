"""`meshtune generate`: a run's model answers prompts or a chat, or is scored against its base."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from meshtune.components.config.dataset import PackedSequenceConfig
from meshtune.components.config.method import RowKind
from meshtune.components.config.schema import ModelConfig
from meshtune.components.data.corpus import load_corpus
from meshtune.components.data.formats.examples import Message
from meshtune.components.data.progress import progress
from meshtune.components.data.prompts import Prompter, before_last_reply
from meshtune.components.data.reading.rows import printable
from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.chat_template import find_chat_template
from meshtune.components.errors import UserError
from meshtune.components.model.generation import Generator, until_stop
from meshtune.components.model.source import ModelSource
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
        self._source = self._base() if config.peft else self._open(ModelConfig(**weights_at(str(folder.final))))
        if self._source.tokenizer is None:
            raise UserError(f"{folder.final} has no tokenizer, so text cannot be put to it.")
        self._tokenizer = self._source.tokenizer
        self._template_setting = final_template(config)
        self._template = find_chat_template(self._template_setting, self._tokenizer, "dataset.chat_template")
        stop = json.loads((folder.final / "generation_config.json").read_text(encoding="utf-8")).get("eos_token_id")
        self._stop_ids: list[int] = [] if stop is None else [stop] if isinstance(stop, int) else stop

    def answer(self, text: str) -> None:
        prompter = self._prompter()
        ids = prompter.ids([prompter.user_turn(text)])
        _print(self._answers(self._tuned(), [ids])[0])

    def answer_file(self, path: Path, output: Path | None) -> None:
        prompts = self._prompter().read(path)
        with created(output) as file:
            answers = self._answers(self._tuned(), [prompt.ids for prompt in prompts])
            for prompt, answer in zip(prompts, answers, strict=True):
                print(json.dumps({"prompt": prompt.text, "answer": answer}, ensure_ascii=False), file=file)

    def chat(self) -> None:
        prompter, generator = self._prompter(), self._tuned()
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
                    (answer,) = self._answers(generator, [prompter.ids(asked)])
                    _print(answer)
                    turns = [*asked, {"role": "assistant", "content": answer}] if answer else turns

    def evaluate(self, path: str | None, limit: int | None, output: Path | None) -> None:
        """Exact match on each sample's last reply. Both models get the same tokens, and stop at the same ones."""
        cases = [(sample, prompt) for sample in self._samples(path, limit) if (prompt := before_last_reply(sample))]
        if not cases:
            raise UserError("--evaluate needs rows with a prompt and a reply, but these are trained as whole texts.")
        prompts = [prompt for _, prompt in cases]
        replies = [until_stop(sample.input_ids[len(prompt) :].tolist(), self._stop_ids) for sample, prompt in cases]
        limits = [len(reply) + _TOKENS_BEYOND_A_REFERENCE for reply in replies]
        columns = {"origin": [sample.origin for sample, _ in cases], "reference": list(map(self._text, replies))}
        base = self._base() if self._config.model.config is None else None
        if base is None:
            logger.info("This run started from random weights, so there is no base model to compare with.")
        with created(output) as file:
            for name in ("tuned", "base") if base else ("tuned",):
                generator = self._generator(base) if base and name == "base" else self._tuned()
                columns[name] = self._answers(generator, prompts, limits, f"the {name} model's answers")
                del generator  # One model is in memory at a time.
                right = sum(a == b for a, b in zip(columns[name], columns["reference"], strict=True))
                print(f"{name:5}  exact match {right / len(cases):6.1%}  ({right:,} of {len(cases):,})", flush=True)
            for row in zip(*columns.values(), strict=True) if output else ():
                print(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False), file=file)

    def _samples(self, path: str | None, limit: int | None) -> list[Sample]:
        """Of the file at `path`, read as the training data was, or of the validation data. Only good replies."""
        config, same = self._config, {"chat_template": self._template_setting}
        if self._options.system is not None:
            same["system"] = self._options.system.replace("{", "{{").replace("}", "}}")
        pairs, _ = kind = RowKind.of(config.method)
        scored = same | {"train_on": "replies" if pairs else "last_reply", "weight": None, "validation_share": 0}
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
        rows = [(part.store, index) for part in parts for index in part.samples[:: 2 if pairs else 1].tolist()]
        rows = [(store, index) for store, index in rows if kind.rating != "label" or store.ratings[index]]
        count = min(len(rows), limit or len(rows))
        # Evenly spread, because files are often sorted by their answer.
        return [store[index] for store, index in (rows[place * len(rows) // count] for place in range(count))]

    def _answers(
        self, generator: Generator, prompts: Sequence[list[int]], limits: Sequence[int] = (), label: str = "answers"
    ) -> list[str]:
        if self._options.max_new_tokens or not limits:
            limits = [self._options.max_new_tokens or _NEW_TOKENS] * len(prompts)
        with progress(generator.answers(prompts, limits), label, lambda: len(prompts)) as answers:
            return [self._text(ids) for _, ids in sorted(answers)]

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()

    def _prompter(self) -> Prompter:
        dataset, kind = self._config.datasets[0], RowKind.of(self._config.method)
        return Prompter(dataset, self._tokenizer, self._template, self._options.system, kind)

    def _tuned(self) -> Generator:
        return self._generator(self._source, self._folder.final if self._config.peft else None)

    def _generator(self, source: ModelSource, adapter: Path | None = None) -> Generator:
        return Generator(source, adapter, self._stop_ids, self._options.temperature)

    def _base(self) -> ModelSource:
        section = base_section(self._folder, self._config, self._options.base_model)
        try:
            return self._open(section.model_copy(update={"tokenizer": str(self._folder.final)}))
        except UserError as error:
            raise UserError(f"{error} If the base model has moved, name it with --base-model.") from None

    def _open(self, section: ModelConfig) -> ModelSource:
        return ModelSource.open(section.model_copy(update={"trust_remote_code": self._options.trust_remote_code}))


def _print(answer: str) -> None:
    print("\n".join("\t".join(map(printable, line.split("\t"))) for line in answer.split("\n")), flush=True)
