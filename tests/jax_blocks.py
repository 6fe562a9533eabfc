"""The inputs and the transformer blocks that the tests of the Flax modules share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from narrowcast.jax import flax as linen
from support import normal

KEY, DECODER = jax.random.key(0), linen.TransformerLayerType.DECODER
X, ENCODED, G = normal(2, 6, 16), normal(2, 5, 12), normal(2, 6, 16, seed=1)
AHEAD = np.arange(6) - np.arange(6)[:, None]
PADDED = (np.maximum(*np.ogrid[:6, :6]) >= np.array([6, 4])[:, None, None, None]).astype(np.uint8)
ENCODED_PADDED = np.broadcast_to(
    np.arange(5) >= np.array([3, 5])[:, None, None, None], (2, 1, 6, 5)
)
SIZES = {"hidden_size": 16, "mlp_hidden_size": 24, "num_attention_heads": 4}
Layer = functools.partial(linen.TransformerLayer, **SIZES)


def shapes_of(module, *arguments, **options):
    return nn.unbox(jax.eval_shape(lambda: module.init(KEY, *arguments, **options)))


def filled(module, *arguments, **options):
    """Variables with no symmetry, made without compiling `init`."""
    variables, seeds = shapes_of(module, *arguments, **options), iter(range(99))
    params = jax.tree.map(lambda p: normal(*p.shape, seed=next(seeds)) / 3, variables.pop("params"))
    return jax.tree.map(lambda v: np.zeros(v.shape, v.dtype), variables) | {"params": params}


BLOCKS = {
    "defaults": ({}, {"hidden": AHEAD > 0}),
    "llama": (
        {
            "num_gqa_groups": 2,
            "layernorm_type": "rmsnorm",
            "mlp_activations": ("linear", "silu"),
            "enable_relative_embedding": False,
            "enable_rotary_pos_emb": True,
            "rotary_pos_emb_group_method": "alternate",
            "scale_attn_logits": True,
            "output_layernorm": True,
            "window_size": (2, 0),
            "softmax_type": "learnable",
        },
        {
            "hidden": (AHEAD > 0) | (AHEAD < -2),
            "functions": (jax.nn.silu, lambda x: x),
            "rotary": False,
            "scale": 0.5,
        },
    ),
    "decoder": (
        {
            "layer_type": DECODER,
            "self_attn_mask_type": "padding_causal",
            "use_bias": True,
            "fuse_qkv_params": False,
            "zero_centered_gamma": True,
            "apply_residual_connection_post_layernorm": True,
            "enable_rotary_pos_emb": True,
            "mlp_activations": ("tanh", jnp.sin),
        },
        {
            "hidden": (AHEAD > 0) | (PADDED > 0),
            "encoded_hidden": ENCODED_PADDED,
            "functions": (jnp.tanh, jnp.sin),
            "zero_centered": True,
            "from_norm": True,
            "rotary": True,
        },
    ),
}


def others(name):
    """A block's arguments after its input."""
    return (ENCODED, PADDED, ENCODED_PADDED) if name == "decoder" else (None, None, None)
