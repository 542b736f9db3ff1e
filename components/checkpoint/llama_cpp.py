"""Finding and running llama.cpp's own tools, which alone know what each model looks like as GGUF."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import PreTrainedTokenizerBase

from meshtune.components.checkpoint.assets import TOKENIZER_CONFIG, added_token_entries, tokenizer_settings
from meshtune.components.errors import RunError, UserError, import_extra, suggest

OUTPUT_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_OF_THE_CONVERTER = "q8_0"
_LINES_OF_A_FAILURE = 4


class LlamaCpp:
    def __init__(self, checkout: Path | None, dtype_name: str, quantization: str | None) -> None:
        """Checks that every tool which this export needs is there."""
        for package in ("gguf", "sentencepiece"):
            import_extra(package, extra="gguf", needed_for="--format gguf")
        self._quantizer, self._converted_type = None, OUTPUT_TYPES[dtype_name]
        self.file_type = (quantization or self._converted_type).lower()
        self._converter = _find("convert_hf_to_gguf.py", checkout)
        if self._converter is None:
            where = f"{checkout} has no" if checkout else "--format gguf needs llama.cpp's"
            raise UserError(
                f"{where} convert_hf_to_gguf.py. Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, and "
                "name that folder with --llama-cpp or in LLAMA_CPP_DIR. It need not be built."
            )
        if self.file_type in (_OF_THE_CONVERTER, *OUTPUT_TYPES.values()):
            self._converted_type = self.file_type
            return
        self._quantizer = _find("llama-quantize", checkout)
        if self._quantizer is None:
            raise UserError(
                f"--quantize {quantization} needs llama-quantize on the PATH. `conda install -c conda-forge llama.cpp` "
                f"or `brew install llama.cpp` brings it. --quantize {_OF_THE_CONVERTER} works without it."
            )
        usage = subprocess.run([self._quantizer, "--help"], capture_output=True, text=True, check=False).stdout
        known = re.findall(r"^ *\d+ +or +(\w+) *:", usage.lower(), re.MULTILINE)
        if known and self.file_type not in known:
            raise UserError(f"--quantize: llama-quantize has no {quantization!r}. {suggest(self.file_type, known)}")

    def convert(
        self, model: Path, tokenizer: PreTrainedTokenizerBase, file: Path, name: str, stop_ids: Collection[int]
    ) -> None:
        """The converter knows of no stop token but EOS, so the others of `stop_ids` are written in afterwards."""
        options = [f"--outfile={file}", f"--outtype={self._converted_type}", f"--model-name={name}"]
        with TemporaryDirectory() as view:
            _link_for_the_converter(model, tokenizer, Path(view))
            _run("converter", sys.executable, self._converter, view, *options)
        earlier = file.with_name("earlier.gguf")
        if self._quantizer:
            _run("quantizer", self._quantizer, file.replace(earlier), file, self.file_type)
        if other_stops := sorted({*stop_ids} - {tokenizer.eos_token_id}):
            slots = zip(("eot", "eom"), other_stops, strict=False)
            tokens = [word for slot, token in slots for word in ("--special-token-by-id", slot, token)]
            editor = sys.executable, "-m", "gguf.scripts.gguf_new_metadata"
            _run("metadata editor", *editor, file.replace(earlier), file, "--force", *tokens)
        earlier.unlink(missing_ok=True)


def print_as_text(file: Path, tokens: Collection[int]) -> None:
    """In place. The converter makes control tokens of special ones, and servers leave those out of a reply."""
    if not tokens:
        return
    gguf = import_extra("gguf", extra="gguf", needed_for="--format gguf")
    reader = gguf.GGUFReader(file, "r+")
    if (types := reader.get_field(gguf.Keys.Tokenizer.TOKEN_TYPE)) is None or max(tokens) >= len(types.data):
        raise RunError("llama.cpp's converter has left the new tokens out of this model's vocabulary.")
    for token in tokens:
        types.parts[types.data[token]][0] = gguf.TokenType.USER_DEFINED
    reader.data.flush()


def _link_for_the_converter(model: Path, tokenizer: PreTrainedTokenizerBase, view: Path) -> None:
    """It looks in tokenizer_config.json for what transformers 5 takes from other files, and would miss new tokens."""
    for entry in model.iterdir():
        (view / entry.name).symlink_to(entry)
    file, added = view / TOKENIZER_CONFIG, tokenizer.added_tokens_decoder
    settings = tokenizer_settings(view) | {"added_tokens_decoder": added_token_entries(tokenizer)}
    if not isinstance(settings.get("extra_special_tokens") or [], dict):  # A marker that is not special gets printed.
        settings["extra_special_tokens"] = [token.content for token in added.values() if token.special]
    if isinstance(tokenizer.chat_template, str):
        settings["chat_template"] = tokenizer.chat_template
    file.unlink(missing_ok=True)
    file.write_text(json.dumps(settings))


def _find(name: str, checkout: Path | None) -> Path | None:
    """In the checkout or its build, or else on the PATH."""
    places = [checkout, checkout / "build" / "bin"] if checkout else []
    found = next((place / name for place in places if os.path.isfile(place / name)), None)  # noqa: PTH113
    found = found or (Path(on_path) if (on_path := shutil.which(name)) else None)
    return found and found.resolve()


def _run(tool: str, *words: object) -> None:
    done = subprocess.run(
        list(map(str, words)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode:
        end = "\n".join(f"  {line[:300]}" for line in done.stdout.strip().splitlines()[-_LINES_OF_A_FAILURE:])
        raise RunError(f"llama.cpp's {tool} failed with code {done.returncode}. Its last words were:\n{end}")
