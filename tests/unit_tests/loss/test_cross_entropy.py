import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshtune.components.launch import allocator
from meshtune.components.loss.cross_entropy import cross_entropy_sum
from meshtune.components.loss.lazy_logits import CHUNK_ROWS, LazyLogits, LogitTransform

VOCAB = 301


def inputs(rows):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((rows, 8), (VOCAB, 8), (VOCAB,))]
    return leaves, torch.randint(VOCAB, (rows,)), torch.randint(1, 4, (rows,))


@pytest.mark.parametrize("rows", [0, 1, 2 * CHUNK_ROWS["cpu"] + 3])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.125, None), (2.0, 3.0)])
def test_fused_loss_and_gradients_equal_autograds(rows, scale, cap):
    (hidden, weight, bias), targets, weights = inputs(rows)
    logits = (hidden.double() @ weight.double().T + bias) * scale
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    expected = -(logits.log_softmax(-1)[torch.arange(rows), targets] * weights).sum()
    found = cross_entropy_sum(LazyLogits(hidden, weight, bias, LogitTransform(scale, cap)), targets, weights)
    torch.testing.assert_close(found, expected.float())
    gradients = [torch.autograd.grad(0.01 * loss, (hidden, weight, bias)) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)


def test_full_logits_never_exist():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    leaves, targets, weights = inputs(4 * CHUNK_ROWS["cpu"])
    with RecordSizes():
        cross_entropy_sum(LazyLogits(*leaves, LogitTransform()), targets, weights).backward()
    assert max(sizes) == CHUNK_ROWS["cpu"] * VOCAB


@pytest.mark.parametrize("fused", [True, False])
def test_a_confident_prediction_over_a_large_vocabulary_keeps_its_digits(fused):
    logits = torch.full((1, 150_000), -17.0)
    logits[0, 0] = 0
    target, weight = torch.tensor([0]), torch.tensor([1])
    given = LazyLogits(torch.ones(1, 1), logits.T, None, LogitTransform()) if fused else logits
    expected = torch.nn.functional.cross_entropy(logits.double(), target).item()
    assert cross_entropy_sum(given, target, weight).item() == pytest.approx(expected, abs=1e-6)


def test_buffers_with_a_mapping_of_their_own_give_the_same_result(monkeypatch):
    leaves, targets, weights = inputs(CHUNK_ROWS["cpu"] + 3)
    results = []
    for threshold in (2**40, 1):
        monkeypatch.setattr(allocator, "_LARGE_BYTES", threshold)
        loss = cross_entropy_sum(LazyLogits(*leaves, LogitTransform()), targets, weights)
        results.append([loss, *torch.autograd.grad(loss, leaves)])
    torch.testing.assert_close(*results)
