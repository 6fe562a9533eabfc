"""Cached weights, and gradients that accumulate in `main_grad`."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from narrowcast.recipe import DelayedScaling
from support import every_recipe, limits
from torch_support import (
    assert_equal,
    error,
    fp32_step,
    history,
    linear,
    quantized,
    randn,
    saved_tensors,
    step,
)


def fused(*sizes, **options):
    layer = linear(*sizes, fuse_wgrad_accumulation=True, **options)
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    return layer


@every_recipe
def test_first_microbatch_caches_the_weight(name):
    layer = linear()
    for _ in range(2):
        for i in range(5):
            x, g = randn(32, 24, seed=i) * (1 - i / 10), randn(32, 40, seed=i)
            x, g = (t.clamp(-2, 2) for t in (x, g))  # Within what delayed scaling has seen.
            got = step(layer, name, x, g, is_first_microbatch=i == 0)
            assert error(got[0], fp32_step(layer, x, g)[0]) < limits(name)[0]
            if name != "delayed":
                twin = linear()
                twin.load_state_dict(layer.state_dict())
                assert_equal(got, step(twin, name, x, g))
        layer.weight.data.neg_()


def test_the_cache_is_reused_but_never_outlives_its_recipe_or_weights():
    layer, x = linear(), randn(7, 24)
    first = step(layer, "current", x, is_first_microbatch=True)[0]
    layer.weight.data.neg_()
    assert_equal(step(layer, "current", x, is_first_microbatch=False)[0], first)
    assert_equal(
        step(layer, "block", x, is_first_microbatch=False)[0], -step(linear(), "block", x)[0]
    )
    layer.load_state_dict(linear().state_dict())
    assert_equal(step(layer, "block", x, is_first_microbatch=False), step(linear(), "block", x))
    layer.weight.data.neg_()
    step(layer, "block", x)
    assert_equal(
        step(layer, "block", x, is_first_microbatch=False)[0], -step(linear(), "block", x)[0]
    )


@pytest.mark.backend
@every_recipe
@pytest.mark.parametrize("first", [None, True])
def test_a_layer_used_twice_sums_both_gradients(name, first):
    x, plain, layer = randn(20, 32), linear(32, 32), fused(32, 32)
    layer.weight.main_grad += 5 * bool(first)
    for f in plain, layer:
        with quantized(name):
            y = f(3 * f(x, first), first)
        y.backward(randn(20, 32, seed=1))
    assert layer.weight.grad is None
    assert error(layer.weight.main_grad, plain.weight.grad) < 1e-6
    w = plain.weight.detach().requires_grad_()
    (3 * (x @ w.T) @ w.T).backward(randn(20, 32, seed=1))
    assert error(plain.weight.grad, w.grad) < limits(name)[1]
    if name == "delayed":
        assert history(layer, 0) == [pytest.approx((3 * x @ w.T).abs().max().item(), rel=0.1)]


@pytest.mark.backend
@pytest.mark.parametrize("name", [None, "current", "block"])
def test_main_grad_accumulates_in_fp32_even_in_an_unaligned_slice(name):
    layer, x = fused(32, 20, params_dtype=torch.bfloat16), randn(24, 32).bfloat16()
    flat = torch.ones(20 * 32 + 1, device=x.device)
    layer.weight.main_grad, layer.weight.grad_added_to_main_grad = flat[1:].view(20, 32), False
    totals = []
    for first in True, False, True:
        with quantized(name) if name else torch.enable_grad():
            y = layer(x, first)
        y.backward(randn(24, 20).bfloat16())
        totals.append(flat[1:].view(20, 32).clone())
    assert error(totals[0], randn(24, 20).bfloat16().float().T @ x.float()) < (
        0.1 if name else 1e-6
    )
    assert not torch.equal(totals[0], totals[0].bfloat16().float())
    torch.testing.assert_close(totals[1:], [2 * totals[0], totals[0]])
    assert flat[0] == 1
    assert layer.weight.grad_added_to_main_grad
    assert not layer.weight.grad.any()


@every_recipe
@pytest.mark.parametrize("fuse", [False, True])
def test_a_head_tied_to_an_embedding(name, fuse):
    head = fused() if fuse else linear()
    tokens, g, w = (
        torch.arange(32).to(head.weight.device),
        randn(32, 40),
        head.weight.detach().requires_grad_(),
    )
    with quantized(name):
        head(torch.nn.functional.embedding(tokens, head.weight)).backward(g)
    (w[tokens] @ w.T).backward(g)
    total = head.weight.grad + (head.weight.main_grad if fuse else 0)
    assert error(total, w.grad) < limits(name)[1]


@every_recipe
def test_a_frozen_layer_needs_no_main_grad_and_saves_no_input(name):
    x, gradients = randn(64, 24, grad=True), []
    for frozen in False, True:
        first, second = fused(), linear(40, 8)
        if frozen:
            del first.requires_grad_(False).eval().weight.main_grad
        with quantized(name):
            second(first(x)).sum().backward()
        gradients.append(x.grad)
        x.grad = None
    assert_equal(*gradients)
    assert first.weight.grad is None
    assert all(len(history(second, row)) == (name == "delayed") for row in range(3))
    with quantized(name):
        assert (
            sum(t.nbytes for t in saved_tensors(lambda: first(randn(640, 24, grad=True))))
            < 640 * 24 / 4
        )


def test_a_missing_main_grad_is_named():
    with pytest.raises(RuntimeError, match=r"main_grad .* \(40, 24\); got None"):
        linear(fuse_wgrad_accumulation=True)(randn(3, 24)).sum().backward()


WRAPPERS = {
    "eager": lambda f: f,
    "compiled": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "checkpoint": lambda f: functools.partial(checkpoint, f, use_reentrant=False),
    "reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_microbatches_and_equal_calls_that_share_one_backward(wrapper):
    torch.compiler.reset()
    layer, x = fused(), randn(7, 24, grad=True)
    twice = WRAPPERS[wrapper](lambda x, first: layer(x, first) + layer(x, first))
    for _ in range(2):
        with quantized("current"):
            loss = sum(twice(x, i == 0).sum() for i in range(3))
        loss.backward()
        once = step(linear(), "current", x, x.new_ones(7, 40))[2]
        assert error(layer.weight.main_grad, 6 * once) < 1e-6


def test_asking_for_the_inputs_gradient_leaves_main_grad_alone():
    layer, x = fused(), randn(7, 24, grad=True)
    with quantized("current"):
        (dx,) = torch.autograd.grad(layer(x), x, randn(7, 40, seed=9))
    assert_equal(dx, step(linear(), "current", x)[1])
    assert not layer.weight.main_grad.any()


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant"])
def test_a_replay_uses_the_cached_weight_of_its_original(wrapper):
    def run(wrap):
        layer, x = linear(), randn(7, 24, grad=True)
        step(layer, "delayed", x, is_first_microbatch=True)
        with quantized("delayed"):
            y = wrap(layer)(x, False)
        step(layer, "delayed", x, is_first_microbatch=True)
        y.sum().backward()
        return x.grad

    assert_equal(run(WRAPPERS[wrapper]), run(WRAPPERS["eager"]))


def test_what_inference_mode_made_serves_training():
    recipe, layer, x = DelayedScaling(amax_history_len=1500), linear(), randn(7, 24)
    with torch.inference_mode(), quantized(recipe):
        y = layer(x, True)
    assert_equal(step(layer, recipe, x, is_first_microbatch=False)[0], y)
    layer.load_state_dict(layer.state_dict())
