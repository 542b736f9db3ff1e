import pytest
import torch

from meshtune.components.data.micro_batch import Segment
from meshtune.components.model.attention import QUERY_TILE, Span, TokenLayout, flat_attention
from meshtune.components.model.structure import UnsupportedModelError

SEGMENTS = [Segment(3), Segment(5), Segment(7, parent=1), Segment(QUERY_TILE + 9, parent=2), Segment(2, parent=1)]
SEGMENTS += [Segment(3, parent=3)]


def dense_attention(query, key, value, window, cap):
    contexts, ends = [], []
    for segment in SEGMENTS:
        context = [] if segment.parent is None else ends[segment.parent]
        for _ in range(segment.length):
            context = [*context, len(contexts)]
            contexts.append(context)
        ends.append(context)
    visible = torch.zeros(len(contexts), len(contexts), dtype=torch.bool)
    for token, context in enumerate(contexts):
        visible[token, context[-window:] if window else context] = True
    scores = 0.3 * query @ key.repeat_interleave(2, 1).mT
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)).transpose(1, 2)


def states(length):
    torch.manual_seed(0)
    return [torch.randn(1, heads, length, 8, dtype=torch.float32, requires_grad=True) for heads in (4, 2, 2)]


@pytest.mark.parametrize("window", [None, 1, 4, QUERY_TILE + 3])
@pytest.mark.parametrize("cap", [None, 0.7])
def test_tokens_see_their_ancestors_and_nothing_else(window, cap):
    inputs = states(sum(segment.length for segment in SEGMENTS))
    layout = TokenLayout(SEGMENTS)
    found, _ = flat_attention(None, *inputs, None, scaling=0.3, sliding_window=window, softcap=cap, token_layout=layout)
    expected = dense_attention(*inputs, window, cap)
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (found, expected)))


def elements_kept_for_backward(layout, query, key, value, **options):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        flat_attention(None, query, key, value, None, token_layout=layout, **options)
    return sum(tensor.untyped_storage().nbytes() // 4 for tensor in kept.values())


def test_samples_do_not_each_keep_a_copy_of_a_long_shared_prefix():
    one, many = (
        elements_kept_for_backward(TokenLayout([Segment(500), *[Segment(4, 0)] * count]), *states(500 + 4 * count))
        for count in (1, 64)
    )
    assert many < 1.6 * one


@pytest.mark.parametrize("options", [{}, {"sliding_window": 3000}, {"softcap": 1.0}], ids=str)
def test_what_is_kept_for_backward_is_far_from_sequence_by_sequence(options):
    length = 8192
    query, key, value = states(length)
    layout = TokenLayout([Segment(length)], [Span(0, length // 2, length)])
    kept = elements_kept_for_backward(layout, query[:, :, length // 2 :], key, value, **options)
    assert 0 < kept < 3 * QUERY_TILE * length


def test_an_argument_that_is_not_implemented_is_refused():
    with pytest.raises(UnsupportedModelError, match="s_aux"):
        flat_attention(None, *states(3), None, token_layout=TokenLayout([Segment(3)]), s_aux=torch.ones(4))
