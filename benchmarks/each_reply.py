"""The tokens that `train_on: each_reply` computes, on chats made of GSM8K's rows.

python benchmarks/each_reply.py gsm8k_train.jsonl
"""

import json
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.batching.split import TOKEN_BUDGET, BatchSplitter
from meshtune.components.data.corpus import load_corpus

CHATS, BATCH_SIZE = 320, 32


def exchange(line: str) -> list[dict[str, str]]:
    """The worked solution is the reasoning, and the number is the reply."""
    row = json.loads(line)
    reasoning, answer = row["answer"].split("#### ")
    reply = {"role": "assistant", "reasoning_content": reasoning, "content": answer}
    return [{"role": "user", "content": row["question"]}, reply]


def main(path: Path, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    exchanges = list(map(exchange, path.read_text(encoding="utf-8").splitlines()))
    print("replies train_on labels tokens", *(f"computed_on_{device}" for device in TOKEN_BUDGET))
    for replies, train_on in product((4, 8), ("replies", "each_reply")):
        chats = (exchanges[row * replies : (row + 1) * replies] for row in range(CHATS))
        rows = ({"messages": [turn for turns in chat for turn in turns]} for chat in chats)
        (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
        keys = {"path": str(folder / "chats.jsonl"), "chat_template": "chatml", "train_on": train_on}
        options = {"tokenizer": tokenizer, "vocab_size": len(tokenizer), "seed": 0}
        corpus = load_corpus([DatasetConfig(**keys)], [], PackedSequenceConfig(), **options)
        batches = GlobalBatches(corpus.train, BATCH_SIZE, seed=0)
        steps = [batches[step + 1] for step in range(batches.steps_per_epoch)]
        samples = [sample for step in steps for sample in step]
        splitters = (BatchSplitter(max_tokens=most, prefix_allowance=more) for most, more in TOKEN_BUDGET.values())
        computed = (sum(len(batch) for step in steps for batch in one.split(step)[0]) for one in splitters)
        print(replies, train_on, sum(one.num_label_tokens for one in samples), sum(map(len, samples)), *computed)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
