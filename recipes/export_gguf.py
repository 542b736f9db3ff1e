"""`meshtune export --format gguf`: a folder with the model for llama.cpp, and a Modelfile for Ollama."""

import logging
import shlex
import shutil
from pathlib import Path

from meshtune.components.checkpoint.export import staged
from meshtune.components.checkpoint.llama_cpp import LlamaCpp, print_as_text
from meshtune.components.checkpoint.model_card import write_model_card
from meshtune.components.checkpoint.modelfile import modelfile
from meshtune.components.data.tokenizing.encoder import plain_prefix
from meshtune.components.errors import UserError
from meshtune.components.generation.questions import Speech
from meshtune.components.model.hub import NOTICES
from meshtune.components.model.source import ModelSource
from meshtune.recipes.finished_run import TrainedModel, prompter_of

logger = logging.getLogger(__name__)


def write_gguf(trained: TrainedModel, source: ModelSource, output: Path, name: str, tools: LlamaCpp) -> None:
    """`source` is the trained model as a whole, with any adapter merged in."""
    if (tokenizer := source.tokenizer) is None:
        raise UserError(f"{trained.path} has no tokenizer, and llama.cpp needs one.")
    prompter, file = prompter_of(trained.config, tokenizer), f"model-{tools.file_type}.gguf"
    added_bos = tokenizer.bos_token if plain_prefix(tokenizer)[:1] == [tokenizer.bos_token_id] else ""
    speech = Speech(source)
    stops = [tokenizer.decode([token]) for token in speech.stop_ids]
    for_ollama = modelfile(file, prompter, added_bos, stops)
    system = ["--system-prompt", prompter.constant_system_prompt] if prompter.constant_system_prompt else []
    commands = [["llama-cli", "-m", file, "--no-escape", *system], ["ollama", "create", "tuned"]]
    if not prompter.can_chat:
        commands[0] = ["llama-completion", "-m", file, "-no-cnv", "-p", "Hello"]
    commands.append(["ollama", "run", "tuned"])

    with staged(output) as staging:
        logger.info("Converting to GGUF as %s.", tools.file_type)
        tools.convert(source.weight_folders[0], tokenizer, staging / file, name, prompter.stop_token_ids)
        print_as_text(staging / file, speech.new_ids)
        (staging / "Modelfile").write_bytes(for_ollama.encode())
        for pattern in NOTICES:
            for notice in source.weight_folders[0].glob(pattern):
                shutil.copyfile(notice, staging / notice.name)
        usage = "".join(f"{shlex.join(command)}\n" for command in commands)
        write_model_card(staging, trained.manifest, trained.metrics, is_adapter=False, gguf_commands=usage)
