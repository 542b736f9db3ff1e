"""Keyed dropout against torch's, forward and backward, on one CPU thread. The two take turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM

from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.sample import Sample
from meshtune.components.launch.allocator import keep_freed_memory
from meshtune.components.model import draws
from meshtune.components.model.attention import flat_attention
from meshtune.components.model.dropout import KeyedDropout
from meshtune.components.model.forward_context import ForwardContext, using_context

RATE, TURNS, HEADS, HEAD_SIZE = 0.1, 15, 8, 64
Work = Callable[[], Tensor]


def hidden(tokens: int, features: int) -> tuple[Work, Work]:
    values = torch.randn(1, tokens, features, requires_grad=True)
    keys = draws.token_keys((0, 1), torch.zeros(tokens, dtype=torch.int64), torch.arange(tokens))
    return lambda: draws.dropped(values, draws.fold(keys, 7), 0, RATE), partial(dropout, values, RATE)


def attention(count: int, length: int) -> tuple[Work, Work]:
    """torch's side is SDPA on each sample."""
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=1, **sizes))
    samples = [Sample(np.zeros(length, np.int64), np.zeros(length, np.int64))] * count
    ((batch,),) = BatchSplitter(share_prefixes=False, whole_samples=True).split(samples)
    context = ForwardContext(batch.segments)
    KeyedDropout(model, torch.device("cpu")).start(batch, context)
    states = [torch.randn(1, HEADS, count * length, HEAD_SIZE, requires_grad=True) for _ in range(3)]

    def keyed() -> Tensor:
        with using_context(context):
            return flat_attention(model, *states, None, dropout=RATE)[0]

    def stock() -> Tensor:
        pieces = zip(*(whole.split(length, 2) for whole in states), strict=True)
        outputs = [scaled_dot_product_attention(*own, dropout_p=RATE, is_causal=True) for own in pieces]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    return keyed, stock


def seconds(work: Work) -> float:
    start = time.process_time()
    output = work()
    output.backward(output.detach())
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()  # As in a run. Page faults would otherwise decide.
    cases = {
        "Hidden states, 2,048 x 1,024": hidden(2048, 1024),
        "Hidden states, 256 x 576": hidden(256, 576),
        "Attention, 1 sample of 1,024 tokens": attention(1, 1024),
        "Attention, 4 samples of 256 tokens": attention(4, 256),
        "Attention, 16 samples of 64 tokens": attention(16, 64),
    }
    print("| Work | Keyed, ms | torch, ms | Ratio |\n|---|---|---|---|")
    for name, sides in cases.items():
        turns = [[seconds(side) for side in sides] for _ in range(TURNS + 2)][2:]
        ours, theirs = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
        low, middle, high = statistics.quantiles([stock / keyed for keyed, stock in turns])
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {middle:.2f} ({low:.2f}-{high:.2f}) |")


if __name__ == "__main__":
    main()
