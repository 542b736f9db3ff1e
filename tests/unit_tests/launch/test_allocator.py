import mmap

import pytest
import torch

from meshtune.components.launch import allocator


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="blocks get mappings of their own only on Linux")
def test_a_large_block_is_used_again_only_when_no_view_of_it_is_left(monkeypatch):
    monkeypatch.setattr(allocator, "_LARGE_BYTES", 1)
    monkeypatch.setattr(allocator, "_spare_mappings", [])

    def block(rows):
        return allocator.large_empty((rows, 1024), torch.float32, torch.device("cpu"))

    view = block(8).fill_(7)[:2]
    address = view.data_ptr()
    other = block(8).zero_()
    assert other.data_ptr() != address
    assert (view == 7).all()
    del view
    smaller = block(5)
    assert (smaller.data_ptr(), smaller.shape) == (address, (5, 1024))
    assert (smaller == 7).all()
