"""A reward model as a reward. It reads the exchange as text, so it may have any tokenizer."""

from collections.abc import Sequence

import numpy as np

from meshtune.components.data.sample import Sample
from meshtune.components.data.tokenizing.encoder import TextEncoder
from meshtune.components.data.tokenizing.replies import shielded, unshielded
from meshtune.components.engine.engine import Engine
from meshtune.components.errors import UserError, first_line
from meshtune.components.generation.own_function import Values
from meshtune.components.generation.questions import Answer, Speech
from meshtune.components.model.settings import position_table_size
from meshtune.components.model.source import ModelSource


class RewardModel:
    def __init__(self, source: ModelSource, engine: Engine, speech: Speech) -> None:
        self._source, self._engine, self._speech = source, engine, speech
        self._most_tokens = position_table_size(source.config) or 0
        if tokenizer := source.tokenizer:
            self._encoder = TextEncoder(tokenizer)
            self._markers = self._encoder.markers(tokenizer.chat_template)  # As in its training, these stay text.

    def __call__(self, answers: Sequence[Answer]) -> Values:
        # The score is read at the end, so what does not fit is cut from the start.
        tokens = (np.array(self._tokens(answer)[-self._most_tokens :], np.int64) for answer in answers)
        return [float(score) for score in self._engine.score([Sample(ids, ids).scored_at_the_end() for ids in tokens])]

    def _tokens(self, answer: Answer) -> list[int]:
        tokenizer, (ids, origin, row, *_) = self._source.tokenizer, answer.question
        if tokenizer is None or self._speech.tokenizer is None:
            tokens = [*ids.tolist(), *answer.reply.ids]
            if max(tokens) >= self._source.vocab_size:
                raise UserError(
                    f"{self._source.name} has no token {max(tokens)}. Without a tokenizer on both sides, a reward "
                    "model reads the model's own tokens, so give each its tokenizer."
                )
            return tokens
        if row.chat is None or not tokenizer.chat_template:
            prompt = self._speech.text(ids.tolist())
            if row.chat and not prompt.rstrip().endswith(row.chat[-1]["content"].rstrip()):
                # The model's own template, whose headers the reward model has never seen.
                prompt = "\n\n".join(turn["content"] for turn in row.chat) + ("" if row.is_text else "\n\n")
            text = prompt + answer.text
            plain = tokenizer(text, split_special_tokens=bool(self._markers.search(text)))["input_ids"]
            return plain if tokenizer.eos_token_id in (None, *plain[-1:]) else [*plain, tokenizer.eos_token_id]
        try:
            chat = [*row.chat, {"role": "assistant", "content": answer.text}]
            text = tokenizer.apply_chat_template(shielded(self._markers, chat), tokenize=False)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"{self._source.name}: its chat template refuses {origin}: {first_line(error)}") from None
        return self._encoder.encode([unshielded(text)])[0].ids
