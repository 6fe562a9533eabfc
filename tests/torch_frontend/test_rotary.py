"""`RotaryPositionEmbedding`, and the rotation under PyTorch's own tools."""

import pytest
import torch

import narrowcast.torch as te
from narrowcast.torch import _rope
from narrowcast.torch.attention.rope import apply_rotary_pos_emb
from torch_support import DEVICE, assert_equal, randn, saved_tensors
from transformer_model import rotate

SLOWED = {"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 4}


@pytest.mark.parametrize(
    ("options", "length", "step", "rates"),
    [
        ({}, 3, 1, [1, 0.01, 1, 0.01]),
        ({"interleaved": True, "rotary_base": 4}, 3, 1, [1, 1, 0.5, 0.5]),
        ({"rotary_percent": 0.5}, 0, 1, [1, 1]),
        (SLOWED, 8, 1 / 2, [1, 0.01, 1, 0.01]),
        (SLOWED, 12, 1 / 3, [1, 0.01, 1, 0.01]),
    ],
)
def test_angles(options, length, step, rates):
    want = (torch.arange(length) + 5).view(-1, 1, 1, 1) * step * torch.tensor(rates).float()
    torch.testing.assert_close(te.RotaryPositionEmbedding(4, **options)(length, 5).cpu(), want)


def test_frequencies_survive_casts_and_the_meta_device():
    def meta():
        with torch.device("meta"):
            return te.RotaryPositionEmbedding(16)

    want = te.RotaryPositionEmbedding(16)
    reset, assigned, loaded, mangled = meta(), meta(), *map(te.RotaryPositionEmbedding, (16, 16))
    reset.reset_parameters()
    assigned.load_state_dict({}, assign=True)
    loaded.load_state_dict({"inv_freq": want.inv_freq.bfloat16()}, assign=True)
    mangled.inv_freq.data = mangled.inv_freq.bfloat16()
    cast = te.RotaryPositionEmbedding(16).to(torch.bfloat16)
    for module in reset, assigned, loaded, mangled, cast, meta().half().to_empty(device=DEVICE):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            got = module(1000)
        assert_equal(got, want(1000))
    cast.inv_freq /= 8  # As scripts do, to stretch the context.
    loaded.load_state_dict(cast.half().state_dict())
    assert_equal(loaded(9), want(9) / 8)


@pytest.mark.parametrize(
    "options", [{"dim": 5}, {"rotary_percent": 0.01}, {"rotary_percent": 2}, {"rotary_base": 0}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        te.RotaryPositionEmbedding(**{"dim": 8} | options)


@pytest.mark.backend
@pytest.mark.parametrize(("packing", "interleaved"), [((1, 4, 2), False), ((2, 2, 1), True)])
def test_rotating_out_of_a_packed_projection(packing, interleaved):
    """Every channel has an angle of its own, so backward is not just a turn the other way."""
    x, angles = randn(2, 5, 8, 12, grad=True), randn(7, 1, 1, 8)
    got = _rope.rotate(x, angles, "bshd", None, None, interleaved, packing)
    heads = ([0, 1, 4, 5], [2, 6], [3, 7]) if interleaved else ([0, 1, 2, 3], [4, 5], [6, 7])
    q, k, v = (x[:, :, each] for each in heads)
    want = rotate(q, angles, interleaved), rotate(k, angles, interleaved), v
    gradients = [randn(*y.shape, seed=i) for i, y in enumerate(want)]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(ys, x, gradients) for ys in (got, want)))
    assert all(y.untyped_storage().nbytes() == y.nbytes for y in got)


@pytest.mark.parametrize("learned", [False, True])
def test_strided_inputs_learned_angles_and_second_derivatives(learned):
    x, angles = randn(3, 2, 2, 16, grad=True), randn(4, 1, 1, 8, grad=learned)

    def derivatives(function):
        y = function(x.transpose(0, 1)[..., ::2], angles).pow(3).sum()
        (dx,) = torch.autograd.grad(y, x, create_graph=True)
        return dx, torch.autograd.grad(dx.square().sum(), (x, angles)[: 1 + learned])

    got = derivatives(lambda x, angles: apply_rotary_pos_emb(x, angles, "bshd").mul_(1))
    torch.testing.assert_close(got, derivatives(rotate), rtol=1e-4, atol=1e-4)


def test_backward_keeps_only_the_tables():
    x, angles = randn(3, 2, 4, 8, grad=True), randn(50, 1, 1, 8)
    assert [t.shape for t in saved_tensors(lambda: apply_rotary_pos_emb(x, angles))] == [
        (3, 1, 8)
    ] * 2


def test_lengths_that_are_not_read_back_spoil_only_their_own_tokens():
    x, angles = randn(6, 2, 8), randn(3, 1, 1, 8)
    compiled = torch.compile(apply_rotary_pos_emb, fullgraph=True, backend="aot_eager")
    y = compiled(x, angles, "thd", cu_seqlens=torch.tensor([0, 2, 99], device=DEVICE))
    assert y.isnan().flatten(1).float().mean(1).tolist() == [0, 0, 0, 0, 0, 1]
    torch.testing.assert_close(y[2:5], rotate(x[None, 2:5], angles)[0])
