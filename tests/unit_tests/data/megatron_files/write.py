"""Writes the files in this folder with megatron-core's own builder.

megatron-core stays out of the test environment, because megatron-fsdp takes other code paths when it can import it.
Run this from an environment that has it. The files here are from version 0.16.1.
"""

from pathlib import Path

import numpy as np

# Documents, each a list of sequences.
DOCUMENTS = [[[5, 6, 7]], [[8, 9], [10, 11, 12]], [[13]], [list(range(100, 125))], [[300, 301]]]

if __name__ == "__main__":
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for name, token_type in (("uint16", np.uint16), ("int32", np.int32)):
        prefix = Path(__file__).with_name(name)
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=token_type)
        for document in DOCUMENTS:
            for sequence in document:
                builder.add_item(torch.tensor(sequence))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
