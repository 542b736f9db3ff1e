"""What `chat_template` names: the tokenizer's own, Jinja, a file, a built-in template, or another model's."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from meshtune.components.data.reading.rows import excerpt
from meshtune.components.data.tokenizing.chat_template import (
    CALL,
    REPLY,
    RESULT,
    SYSTEM,
    THOUGHT,
    USER,
    ChatTemplate,
    Templates,
)
from meshtune.components.data.tokenizing.encoder import plain_prefix
from meshtune.components.errors import UserError, first_line

BUILT_IN = {"chatml": ("<|im_start|>", "<|im_end|>"), "alpaca": ()}
"""Each is a file in `templates/`, and needs these markers as tokens."""
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".jinja", ".jinja2", ".j2", ".txt", ".json")
# Such as <think> or <tool_call>. Unless it is a special token, it is text that works in any number of pieces.
_TAG = re.compile(r"</?\w+>")
_PROBES = (
    [SYSTEM, USER, REPLY],
    [USER, {**REPLY, "reasoning_content": THOUGHT}],
    [USER, CALL],
    [USER, CALL, RESULT, REPLY],
)


def find_chat_template(setting: str | None, tokenizer: PreTrainedTokenizerBase | None, key: str) -> Templates | None:
    """What `setting` means, or None for no template."""
    own = getattr(tokenizer, "chat_template", None)
    named = own if isinstance(own, dict) else {"default": own}
    if setting is None or setting in named:
        return (own if setting is None else named[setting]) or None
    if setting == "none":
        return None
    if "{{" in setting or "{%" in setting:
        return setting
    path = os.path.expanduser(setting)  # noqa: PTH111  Unlike pathlib, these raise nothing for an impossible path.
    if not os.path.isfile(path):  # noqa: PTH113
        if setting in BUILT_IN:
            return tokenizer and _built_in(setting, tokenizer, key)
        if os.path.isdir(path) or (_HUB_ID.fullmatch(setting) and not setting.endswith(_FILE_ENDINGS)):  # noqa: PTH112
            return tokenizer and _borrowed(path, tokenizer, key)
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"{key}: {excerpt(setting)} is neither Jinja nor a readable file: {first_line(error)}. "
            f"It may also be {', '.join(BUILT_IN)}, or a model's id or folder."
        ) from None
    if Path(setting).suffix == ".json":
        raise UserError(f"{key}: {setting} is JSON. Put the template itself into a .jinja file.")
    return source


def _built_in(name: str, tokenizer: PreTrainedTokenizerBase, key: str) -> str:
    _check_markers(BUILT_IN[name], name, tokenizer, key)
    source = (Path(__file__).with_name("templates") / f"{name}.jinja").read_text(encoding="utf-8")
    # Many tokenizers name a BOS that their model never saw at the start of a text.
    return "{{- bos_token -}}\n" * (tokenizer.bos_token_id in plain_prefix(tokenizer)) + source


def _borrowed(model: str, tokenizer: PreTrainedTokenizerBase, key: str) -> Templates:
    try:
        lender = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # The hub client raises its HTTP library's too.
        raise UserError(
            f"{key}: {model} is no file, and no model whose tokenizer loads: {first_line(error)[:300]}"
        ) from None
    if not (templates := lender.chat_template):
        raise UserError(f"{key}: {model} has no chat template. Name an instruction-tuned model, or chatml.")
    # Only what text chats show counts: a template may also know markers for images.
    sources = templates.values() if isinstance(templates, dict) else [templates]
    renderers = [ChatTemplate(source, tokenizer, key, {}) for source in sources]
    shown = "".join(renderer.probe(chat) for renderer in renderers for chat in _PROBES)
    tokens = [token for token in lender.added_tokens_decoder.values() if token.content.strip()]
    markers = [token.content for token in tokens if token.special or not _TAG.fullmatch(token.content)]
    _check_markers((marker for marker in markers if marker in shown), f"the template of {model}", tokenizer, key)
    return templates


def _check_markers(markers: Iterable[str], template: str, tokenizer: PreTrainedTokenizerBase, key: str) -> None:
    known = {token.content for token in tokenizer.added_tokens_decoder.values()}
    if missing := [marker for marker in markers if marker not in known]:
        raise UserError(
            f"{key}: {template} has markers that are not single tokens of this model's tokenizer. "
            f"List them in model.new_tokens: {json.dumps(missing, ensure_ascii=False)}"
        )
