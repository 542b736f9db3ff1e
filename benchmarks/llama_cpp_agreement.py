"""Does a model that is tuned here answer in llama.cpp as it does in `meshtune generate`?

    python -m benchmarks.llama_cpp_agreement polite_pairs.json

The file has Alpaca's columns. Its last 20 instructions are asked, and the first 160 rows are trained. It needs
llama-server on the PATH and the converter in LLAMA_CPP_DIR. If ollama is on the PATH, that is asked too.
"""

import argparse
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import meshtune
from meshtune.cli import main as command
from tests.serving import llama_server, ollama_server

SYSTEM = 'You are "Ada". Answer politely.'
PROMPTS, TRAINED_ROWS, NEW_TOKENS = 20, 160, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="config keys, such as peft=lora")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    rows = [
        {"prompt": f"{row['instruction']}\n\n{row['input']}".strip(), "completion": row["output"]}
        for row in json.loads(arguments.data.read_bytes())
    ]
    prompts = [row["prompt"] for row in rows[-PROMPTS:]]

    with TemporaryDirectory() as scratch:
        run, gguf, asked, answered = (Path(scratch, name) for name in ("run", "gguf", "asked.jsonl", "answered.jsonl"))
        config = {
            "output_dir": str(run),
            "model": {"pretrained_model_name_or_path": arguments.model},
            "dataset": {"path": str(_write(Path(scratch, "rows.jsonl"), rows[:TRAINED_ROWS])), "system": SYSTEM},
            "step_scheduler": {"global_batch_size": 16},
            "optimizer": {"lr": 1e-4},
            "checkpoint": {"enabled": False},
        }
        meshtune.train(config, arguments.overrides)
        _write(asked, [{"prompt": prompt} for prompt in prompts])
        command(["generate", str(run), f"--prompts={asked}", f"--output={answered}", f"--max-new-tokens={NEW_TOKENS}"])
        command(["export", str(run), f"--output={gguf}", "--format=gguf"])
        ours = [json.loads(line)["answer"] for line in answered.read_text().splitlines()]

        # Ollama has the system prompt from the Modelfile.
        servers = {"llama.cpp": (llama_server(gguf / "model-f16.gguf"), [{"role": "system", "content": SYSTEM}])}
        servers |= {"Ollama": (ollama_server(gguf), [])} if shutil.which("ollama") else {}
        for name, (server, opening) in servers.items():
            with server as reply:
                theirs = [reply([*opening, {"role": "user", "content": it}], NEW_TOKENS)[0].strip() for it in prompts]
            differences = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
            print(f"{name}: {PROMPTS - len(differences)} of {PROMPTS} answers are the same text.")
            for one, other in differences:
                print(f"  meshtune: {one!r}\n  {name}: {other!r}")
        print(f"The answers have {sum(len(answer.split()) for answer in ours) / PROMPTS:.0f} words on average.")


def _write(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    main()
