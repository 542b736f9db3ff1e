import mmap

import pytest
import torch

from meshtune.components.launch import allocator
from meshtune.components.launch.allocator import memory_metrics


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


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_set_the_allocator_up(monkeypatch, variable):
    settings, real = [], torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda text: real(text) or settings.append(text))
    if variable:
        monkeypatch.setenv(variable, "expandable_segments:False")
    allocator.expand_segments()
    assert settings == ([] if variable else ["expandable_segments:True"])


def test_a_gpu_also_reports_what_it_has_reserved(monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 2**30)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 3 * 2**30)
    assert memory_metrics(torch.device("cuda")) == {"peak_memory_gib": 1, "peak_reserved_gib": 3}
    assert list(memory_metrics(torch.device("cpu"))) == ["peak_memory_gib"]
