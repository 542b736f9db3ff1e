import numpy as np
import pytest
import torch

from meshtune.components.data.batching.micro_batch import Segment
from meshtune.components.device.kernels import WrongResultError
from meshtune.components.model.attention import block_sparse, cascade, flat_attention, segments, tiles
from meshtune.components.model.attention.options import Options
from meshtune.components.model.attention.segments import QUERY_TILE
from meshtune.components.model.forward_context import ForwardContext, Span, using_context
from meshtune.components.model.structure import UnsupportedModelError
from meshtune.components.parallel.context import assign_spans
from tests.kernels import compile_on_the_cpu, count_calls

SEGMENTS = [Segment(3), Segment(5), Segment(7, parent=1), Segment(QUERY_TILE + 9, parent=2), Segment(3, parent=3)]
SEGMENTS += [Segment(2, parent=1)]


def attend(context, query, key, value, **options):
    with using_context(context):
        return flat_attention(None, query, key, value, None, scaling=0.3, **options)[0]


def visibility(segments, window):
    contexts, ends = [], []
    for segment in segments:
        context = [] if segment.parent is None else ends[segment.parent]
        for _ in range(segment.length):
            context = [*context, len(contexts)]
            contexts.append(context)
        ends.append(context)
    visible = np.zeros((len(contexts), len(contexts)), bool)
    for token, context in enumerate(contexts):
        visible[token, context[-window:] if window else context] = True
    return torch.from_numpy(visible)


def dense_attention(segments, query, key, value, sliding_window=None, softcap=None, s_aux=None):
    scores = 0.3 * query @ key.repeat_interleave(2, 1).mT
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    weights = scores.exp() * visibility(segments, sliding_window)
    total = weights.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.exp()[:, None, None])
    return (weights / total @ value.repeat_interleave(2, 1)).transpose(1, 2)


def states(length):
    torch.manual_seed(0)
    return [torch.randn(1, heads, length, 8, dtype=torch.float32, requires_grad=True) for heads in (4, 2, 2)]


def assert_same_with_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (found, expected)))


def random_share(seed):
    """A random forest, as one rank of one, two or three sees it, and the tokens that this rank has queries for."""
    generator, ranks = np.random.default_rng(seed), 1 + seed % 3
    segments, open_path = [], []
    for index in range(generator.integers(1, 14)):
        open_path = open_path[: generator.integers(0, len(open_path) + 2)]
        length = ranks * int(generator.choice([1, 2, 9, 30, 140]))
        segments.append(Segment(length, open_path[-1] if open_path else None))
        open_path.append(index)
    context = ForwardContext(
        segments, assign_spans([segment.length for segment in segments], ranks)[generator.integers(ranks)]
    )
    return context, [context.starts[index] + at for index, start, stop in context.spans for at in range(start, stop)]


@pytest.mark.parametrize("window", [None, 1, 4, QUERY_TILE + 3])
@pytest.mark.parametrize("extra", ["none", "cap", "sinks"])
def test_tokens_see_their_ancestors_and_nothing_else(window, extra):
    inputs = states(sum(segment.length for segment in SEGMENTS))
    sinks = torch.randn(4, requires_grad=True)
    options = {"sliding_window": window} | {"none": {}, "cap": {"softcap": 0.7}, "sinks": {"s_aux": sinks}}[extra]
    found, expected = (
        attend(ForwardContext(SEGMENTS), *inputs, **options),
        dense_attention(SEGMENTS, *inputs, **options),
    )
    assert_same_with_gradients(found, expected, inputs + [sinks] * (extra == "sinks"))


@pytest.mark.parametrize("kernel", ["tiles", "cascade", "segments"])
@pytest.mark.parametrize("seed", range(30))
def test_random_forests_on_any_rank(monkeypatch, kernel, seed):
    monkeypatch.setattr(tiles, "supports", lambda *_: kernel == "tiles")
    monkeypatch.setattr(cascade, "supports", lambda *_: kernel == "cascade")
    window = 20 if seed % 2 and kernel != "cascade" else None
    context, own = random_share(seed)
    query, key, value = inputs = states(context.starts[-1])
    expected = dense_attention(context.segments, *inputs, window)[:, own]
    assert_same_with_gradients(attend(context, query[:, :, own], key, value, sliding_window=window), expected, inputs)


@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("seed", range(15))
def test_the_gpu_kernels_tiles_and_rule_give_the_same_mask(seed, window):
    context, own = random_share(seed)
    mask = block_sparse.block_mask(block_sparse.mask_tables(context, window, torch.device("cpu")))
    rule = mask.mask_mod(0, 0, torch.arange(mask.seq_lengths[0])[:, None], torch.arange(mask.seq_lengths[1]))

    def covered(name):
        counts, indices = (getattr(mask, f"{name}_{part}")[0, 0] for part in ("num_blocks", "indices"))
        tiles = torch.zeros_like(indices, dtype=torch.bool)
        tiles.scatter_(1, indices.long(), torch.arange(indices.shape[1]) < counts[:, None])
        return tiles.repeat_interleave(block_sparse.TILE, 0).repeat_interleave(block_sparse.TILE, 1)

    expected = torch.zeros_like(rule[: len(own)])
    expected[:, : context.starts[-1]] = visibility(context.segments, window)[own]
    for partly, fully in ((covered("kv"), covered("full_kv")), (covered("q").T, covered("full_q").T)):
        assert not (partly & fully).any()
        assert torch.equal((fully | (partly & rule))[: len(own)], expected)


def test_the_gpu_kernel_skips_the_tiles_of_other_documents():
    context = ForwardContext([Segment(512)] * 8)
    mask = block_sparse.block_mask(block_sparse.mask_tables(context, None, torch.device("cpu")))
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (8 * 4, 8 * 6)


def test_the_gpu_kernel_traces_with_a_soft_cap_a_window_and_sinks(monkeypatch):
    compile_on_the_cpu(monkeypatch)
    calls, (context, own) = count_calls(monkeypatch), random_share(4)
    context.block_sparse = True
    query, key, value = inputs = states(context.starts[-1])
    options = {"sliding_window": 50, "softcap": 0.7, "s_aux": torch.randn(4, requires_grad=True)}
    expected = dense_attention(context.segments, *inputs, **options)[:, own]
    found = attend(context, query[:, :, own], key, value, **options)
    assert_same_with_gradients(found, expected, [*inputs, options["s_aux"]])
    assert calls["attention"] == 1


def test_the_gpu_kernels_trial_sees_a_forgotten_window():
    def dense(query, key, value, sinks, tables, scale, cap):
        visible = block_sparse.block_mask(tables).mask_mod(
            0, 0, torch.arange(len(query))[:, None], torch.arange(len(key))
        )
        inputs = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*inputs, visible, scale=scale).transpose(0, 1)

    def forgetful(query, key, value, sinks, tables, *rest):
        return dense(query, key, value, sinks, tables | {"nearest": 0 * tables["nearest"]}, *rest)

    like = [torch.empty(0, 2, 8, requires_grad=True)] * 3
    block_sparse.trial(dense, like, Options(0.3))
    with pytest.raises(WrongResultError):
        block_sparse.trial(forgetful, like, Options(0.3))


def test_the_marker_of_a_lower_right_mask_takes_no_memory():
    assert segments._lower_right(2**15, 2**18).untyped_storage().nbytes() == 0
    query, key, value = states(9)
    found = segments._fused(query[:, :, 5:], key, value, segments._lower_right(4, 9), Options(0.3))
    torch.testing.assert_close(found.transpose(1, 2), dense_attention([Segment(9)], query, key, value)[:, 5:])


def elements_kept_for_backward(context, query, key, value, **options):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        attend(context, query, key, value, **options)
    return sum(tensor.untyped_storage().nbytes() // 4 for tensor in kept.values())


@pytest.mark.parametrize("options", [{}, {"sliding_window": 490}], ids=str)
def test_samples_do_not_each_keep_a_copy_of_a_long_shared_prefix(options):
    one, many = (
        elements_kept_for_backward(
            ForwardContext([Segment(500), *[Segment(4, 0)] * count]), *states(500 + 4 * count), **options
        )
        for count in (1, 64)
    )
    assert many < 1.6 * one


@pytest.mark.parametrize("options", [{}, {"sliding_window": 3000}, {"softcap": 1.0}], ids=str)
def test_what_is_kept_for_backward_is_far_from_sequence_by_sequence(options):
    length = 8192
    query, key, value = states(length)
    context = ForwardContext([Segment(length)], [Span(0, length // 2, length)])
    kept = elements_kept_for_backward(context, query[:, :, length // 2 :], key, value, **options)
    assert 0 < kept < 3 * QUERY_TILE * length


def test_an_argument_that_is_not_implemented_is_refused():
    with pytest.raises(UnsupportedModelError, match="position_bias"):
        attend(ForwardContext([Segment(3)]), *states(3), position_bias=torch.ones(4))
