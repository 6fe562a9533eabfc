"""Moving weights between the PyTorch and the Flax layers."""

import contextlib
import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import narrowcast.jax as jte
import narrowcast.torch as te
import oracle
from jax_support import assert_equal
from narrowcast.interop import flax_to_torch, torch_to_flax
from narrowcast.recipe import DelayedScaling
from support import STEADY, normal

X, KEY = normal(2, 5, 32), jax.random.key(0)
TORCH_BLOCK = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd"}
FLAX_BLOCK = {
    "hidden_dropout": 0,
    "attention_dropout": 0,
    "layernorm_epsilon": 1e-5,
    "use_bias": True,
    "scale_attn_logits": True,
    "enable_relative_embedding": False,
}


def randomized(module):
    with torch.no_grad():
        for i, parameter in enumerate(module.parameters()):
            parameter.copy_(torch.tensor(normal(*parameter.shape, seed=i)) / 5)
    return module


def run(module, *inputs, **options):
    device = next(module.parameters()).device
    moved = {name: torch.tensor(x, device=device) for name, x in options.items()}
    return module(*(torch.tensor(x, device=device) for x in inputs), **moved).cpu()


def assert_returns_whole(module, blank, layer, variables=None):
    want, got = module.state_dict(), flax_to_torch(layer, blank, variables).state_dict()
    for name in want:
        torch.testing.assert_close(got[name].float(), want[name].float(), rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"fuse_qkv_params": True, "num_gqa_groups": 2, "activation": "swiglu"}
            | {"normalization": "RMSNorm", "zero_centered_gamma": True},
            {"num_gqa_groups": 2, "mlp_activations": ("linear", "silu")}
            | {"layernorm_type": "rmsnorm"},
        ),
        (
            {"layer_type": "decoder", "output_layernorm": True, "softmax_type": "learnable"},
            {"layer_type": jte.flax.TransformerLayerType.DECODER, "output_layernorm": True}
            | {"softmax_type": "learnable", "zero_centered_gamma": True},
        ),
    ],
)
def test_transformer_layers_give_the_same_results(ours, theirs):
    blank = te.TransformerLayer(32, 24, 4, **TORCH_BLOCK, **ours)
    module = randomized(copy.deepcopy(blank))
    layer = jte.flax.TransformerLayer(32, 24, 4, **FLAX_BLOCK, **theirs)
    encoded = {"encoder_output": normal(2, 3, 32)} if "layer_type" in ours else {}
    inputs = X, *encoded.values()
    variables = torch_to_flax(module, layer, jax.eval_shape(layer.init, KEY, *inputs))
    got = jax.jit(layer.apply)(variables, *inputs)
    assert oracle.error(got, run(module, X, **encoded).detach()) < 1e-5
    assert_returns_whole(module, blank, layer, variables)


@pytest.mark.parametrize(("name", "exact"), [("mxfp8", True), ("current", False)])
def test_quantized_projections_keep_their_codes_where_blocks_allow(name, exact):
    recipe, options = STEADY[name], {"attention_dropout": 0, "qkv_format": "bshd", "bias": False}
    with te.quantized_model_init(True, recipe, emulate=True):
        module, blank = (te.MultiheadAttention(32, 2, **options) for _ in range(2))
    randomized(module)

    def build():
        options = {"input_layernorm": False, "scale_attn_logits": True, "rngs": nnx.Rngs(0)}
        layer = jte.nnx.MultiHeadAttention(32, 16, 2, **options)
        return jte.nnx.quantize_params(layer, recipe, training=True, emulate=True)

    with contextlib.nullcontext() if exact else pytest.warns(UserWarning, match="rounded again"):
        layer = torch_to_flax(module, nnx.eval_shape(build))
    assert_equal(layer.out.kernel[...].codes().T, module.proj.weight.codes().cpu().numpy())
    got = jax.jit(lambda layer: layer(X)[0])(layer)
    assert oracle.error(got, run(module, X).detach()) < (1e-5 if exact else 0.1)
    if exact:
        assert_returns_whole(module, blank, layer)


def test_delayed_scales_carry_on_in_both_directions():
    recipe, layer = DelayedScaling(1, amax_history_len=4), jte.flax.DenseGeneral(8)
    module, other = randomized(te.Linear(32, 8)), te.Linear(32, 8)

    def torch_step(module, x):
        with te.autocast(recipe=recipe, emulate=True):
            y = run(module, x)
        y.sum().backward()
        return y.detach()

    @jax.jit
    def flax_step(variables, x):
        y, pullback = jax.vjp(lambda v: layer.apply(v, x), variables)
        return y, variables | {"fp8_metas": pullback(np.ones(y.shape, y.dtype))[0]["fp8_metas"]}

    torch_step(module, X * 4)
    with jte.autocast(True, recipe, emulate=True):
        variables = torch_to_flax(module, layer, jax.eval_shape(layer.init, KEY, X))
        y, variables = flax_step(variables, X * 7)
    assert oracle.error(y, torch_step(module, X * 7)) < 1e-5
    flax_to_torch(layer, other, variables, recipe=recipe)
    assert torch.equal(other.get_extra_state(), module.get_extra_state())
    del variables["fp8_metas"]["uses"], variables["fp8_metas"]["fitted_to"]  # As TE has it.
    other = flax_to_torch(layer, te.Linear(32, 8), variables, recipe=recipe)
    assert torch.equal(other.get_extra_state(), module.get_extra_state())


def test_layers_that_do_not_match_are_refused_and_left():
    def mlp(**options):
        options = {"intermediate_dim": 8, "epsilon": 1e-5, "use_bias": True} | options
        layer = jte.flax.LayerNormMLP(**options)
        return layer, jax.tree.map(
            lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(layer.init, KEY, X)
        )

    module = te.LayerNormMLP(32, 8)
    before = copy.deepcopy(module.state_dict())
    for options, message in (
        ({"use_bias": False}, "only the PyTorch one has wi_bias, wo_bias"),
        ({"intermediate_dim": 9}, r"wi_kernel has shape \(32, 1, 9\) in Flax"),
        ({"activations": ("relu",)}, "the activation is 'gelu' in PyTorch"),
        ({"layernorm_type": "rmsnorm"}, "the norm is 'layernorm' in PyTorch"),
    ):
        layer, variables = mlp(**options)
        with pytest.raises(ValueError, match=message):
            flax_to_torch(layer, module, variables)
    with pytest.raises(TypeError, match="goes with narrowcast's LayerNormMLP"):
        flax_to_torch(jte.flax.LayerNorm(), module, variables)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="epsilon is 1e-05 in PyTorch and 0.1 in Flax"):
        torch_to_flax(module, *mlp(epsilon=0.1))
