"""Time and memory of preparing chat rows: at two sizes, from the cache, and beside TRL.

    python benchmarks/data_preparation.py [--rows 100000] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each measurement has its own process. Its clock starts when the libraries and the tokenizer are loaded.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

VOCABULARY = "the a my order card large small coffee tea has not arrived please thank you when will it be ready today"


class Measurement(NamedTuple):
    seconds: float
    peak_mib: float
    added_mib: float
    """The part of the peak that came after the clock started."""
    samples: int


def write_chats(path: Path, count: int) -> Path:
    draw, words = random.Random(0), VOCABULARY.split()

    def turn(role: str, longest: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(words, k=draw.randint(4, longest)))}

    with path.open("w") as file:
        for _ in range(count):
            turns = [part for _ in range(draw.randint(1, 3)) for part in (turn("user", 20), turn("assistant", 40))]
            print(json.dumps({"messages": turns}), file=file)
    return path


def measure(work: Callable[[], int]) -> Measurement:
    def peak_mib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before, start = peak_mib(), time.perf_counter()
    samples = work()
    return Measurement(time.perf_counter() - start, peak_mib(), peak_mib() - before, samples)


def with_meshtune(path: Path, model: str) -> Measurement:
    from transformers import AutoTokenizer

    from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig
    from meshtune.components.data.batching.global_batch import GlobalBatches
    from meshtune.components.data.corpus import load_corpus

    tokenizer = AutoTokenizer.from_pretrained(model)

    def work() -> int:
        train = [DatasetConfig(path=str(path))]
        corpus = load_corpus(train, [], PackedSequenceConfig(), tokenizer=tokenizer, vocab_size=len(tokenizer), seed=0)
        GlobalBatches(corpus.train, 32, seed=0)[1]
        return corpus.train[0].num_units

    return measure(work)


def with_trl(path: Path, model: str) -> Measurement:
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(model)
    # TRL prepares its data while it builds the trainer, which wants a model.
    tiny = LlamaConfig(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    network = LlamaForCausalLM(tiny)
    settings = SFTConfig(str(path.parent), assistant_only_loss=True, max_length=2048, use_cpu=True, bf16=False)

    def work() -> int:
        rows = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "trl"))
        return len(SFTTrainer(network, settings, train_dataset=rows, processing_class=tokenizer).train_dataset)

    return measure(work)


def run(label: str, method: Callable[[Path, str], Measurement], path: Path, model: str) -> Measurement:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(method, path, model).result()
    print(
        f"{label:<18}{result.samples:>10,} samples {result.seconds:>7.1f} s "
        f"{result.peak_mib:>6.0f} MiB at peak, {result.added_mib:.0f} of them for the data",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller size; the larger is ten times as many")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MESHTUNE_CACHE"] = folder
        os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
        small_file = write_chats(Path(folder, "small.jsonl"), arguments.rows)
        large_file = write_chats(Path(folder, "large.jsonl"), 10 * arguments.rows)
        trl = run("TRL", with_trl, small_file, arguments.model)
        small = run("meshtune", with_meshtune, small_file, arguments.model)
        large = run("meshtune", with_meshtune, large_file, arguments.model)
        again = run("meshtune, cached", with_meshtune, large_file, arguments.model)
    print(f"meshtune is {trl.seconds / small.seconds:.2f} times as fast as TRL.")
    print(f"Ten times the rows take {large.seconds / small.seconds:.2f} times the time", end=" ")
    print(f"and {large.peak_mib / small.peak_mib:.2f} times the peak memory.")
    print(f"From the cache, they take {again.seconds / large.seconds:.1%} of the time.")


if __name__ == "__main__":
    main()
