"""`CudaRNGStatesTracker`, and the random numbers of tensor-parallel layers."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import narrowcast.torch as te
from ranks import run
from torch_parallel_support import gradients
from torch_support import DEVICE, assert_equal, randn

draw = functools.partial(torch.rand, 8, device=DEVICE)


def tracker_of(seed):
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", seed)
    return tracker


def test_a_fork_continues_its_own_stream_and_leaves_the_default_one():
    torch.manual_seed(5)
    stream = [draw() for _ in range(4)]
    torch.manual_seed(0)
    default = draw()
    torch.manual_seed(0)
    tracker, got = tracker_of(5), []
    start = tracker.get_states()
    with tracker.fork():
        got.append(draw())
        with tracker.fork():
            got.append(draw())
    with contextlib.suppress(KeyError), tracker.fork():
        got.append(draw())
        raise KeyError
    with tracker.fork():
        got.append(draw())
    assert_equal([got, draw()], [stream, default])
    tracker.set_states(start)
    with tracker.fork():
        assert_equal(draw(), stream[0])


def test_misuse_is_named():
    tracker = tracker_of(5)
    for call, message in (
        (lambda: tracker.add("other", 5), "seed 5"),
        (lambda: tracker.add("model-parallel-rng", 6), "name 'model-parallel-rng'"),
        (lambda: tracker.fork("other"), "no random stream 'other'"),
        (lambda: tracker.reset() or tracker.fork(), "call add"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False, None])
def test_a_checkpoint_draws_again_what_it_drew(outer, inner):
    def train(wrap, wrap_inside):
        tracker, x = tracker_of(5), randn(8, grad=True)

        def noisy(x):
            with tracker.fork():
                return (x * draw()).sin()

        def block(x):
            return noisy(wrap_inside(noisy)(noisy(x)))

        loss = sum(wrap(block)(x * i).sum() for i in (1, 2))  # Two microbatches in flight.
        for _ in range(2):
            loss.backward(retain_graph=True)
        return x.grad, tracker.get_states()

    def wrapper(reentrant):
        if reentrant is None:
            return lambda function: function
        return lambda function: functools.partial(checkpoint, function, use_reentrant=reentrant)

    want = train(wrapper(None), wrapper(None))
    torch.testing.assert_close(train(wrapper(outer), wrapper(inner)), want)


def test_weights_are_drawn_from_the_named_stream():
    tracker = tracker_of(5)
    tracker.add("experts", 6)
    before = torch.get_rng_state()
    layer = te.Linear(4, 4, get_rng_state_tracker=lambda: tracker, rng_tracker_name="experts")
    assert_equal(torch.get_rng_state(), before)
    torch.manual_seed(6)
    assert_equal(layer.weight, te.Linear(4, 4).weight)
    assert copy.deepcopy(layer).get_rng_state_tracker() is tracker


def dropping(tracked):
    """The ranks are seeded alike, and given the same input."""
    tracker, found = tracker_of(10 + dist.get_rank()), {}
    parallel = {"tp_group": dist.group.WORLD, "set_parallel_mode": True}
    parallel["get_rng_state_tracker"] = (lambda: tracker) if tracked else None
    x = randn(4, 2, 16)
    for sequence in False, True:
        layer = te.TransformerLayer(
            16, 16, 2, None, 1e-5, 0.5, 0.5, sequence_parallel=sequence, **parallel
        )
        states, want = tracker.get_states(), gradients(layer, None, x, x)
        tracker.set_states(states)
        again = functools.partial(checkpoint, layer, use_reentrant=False)
        assert_equal(gradients(layer, None, x, x, again), want)
        found[sequence] = want["y"] == x if sequence else want["y"]
    return found, layer.layernorm_mlp.fc1_weight.detach(), draw()


@pytest.mark.parametrize("tracked", [True, False])
def test_ranks_share_the_masks_of_shared_tokens_only(tracked):
    (first, weight, after), (second, other_weight, other_after) = run(2, dropping, tracked)
    assert_equal([first[False], after], [second[False], other_after])
    assert first[True].any()
    assert not torch.equal(first[True], second[True])
    assert not torch.equal(weight, other_weight)
