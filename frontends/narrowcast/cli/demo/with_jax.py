"""The demo's model and training step, in JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import narrowcast.jax as te
from narrowcast.cli.demo.task import ADAM_BETAS, CLIP_NORM, NORM_EPSILON, VOCABULARY, Size
from narrowcast.recipe import Recipe

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.scale_by_adam(*ADAM_BETAS))


class Model(nn.Module):
    """The embeddings and the head stay in high precision, as is usual."""

    size: Size
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width = self.size.width
        positions = self.param("positions", nn.initializers.zeros, (self.size.context, width))
        x = (nn.Embed(VOCABULARY, width, name="tokens")(tokens) + positions).astype(self.dtype)
        for i in range(self.size.layers):
            x = te.flax.TransformerLayer(
                width,
                4 * width,
                self.size.heads,
                layernorm_epsilon=NORM_EPSILON,
                enable_relative_embedding=False,
                scale_attn_logits=True,
                scaled_query_init=False,
                name=f"block{i}",
            )(x, deterministic=True)
        head = nn.Dense(VOCABULARY, use_bias=False, dtype=self.dtype, name="head")
        return head(te.flax.LayerNorm(NORM_EPSILON, name="norm")(x))


def _parameters(size: Size, seed: int) -> Any:
    (tokens, positions, head), blocks = size.weights(seed)
    norm = {"scale": [1.0] * size.width, "ln_bias": [0.0] * size.width}
    made = {"tokens": {"embedding": tokens}, "positions": positions, "head": {"kernel": head.T}}
    for i, (qkv, out, up, down) in enumerate(blocks):
        made[f"block{i}"] = {
            "attention": {
                "qkv": {"kernel": qkv.T.reshape(size.width, 3, -1), **norm},
                "out": {"kernel": out.T},
            },
            "mlp": {"wi_kernel": up.T[:, None], "wo_kernel": down.T, **norm},
        }
    return jax.tree.map(jnp.array, made | {"norm": norm}, is_leaf=lambda x: not isinstance(x, dict))


@functools.partial(jax.jit, static_argnums=0)
def _state(model: Model, key: jax.Array) -> Any:
    variables = nn.unbox(model.init(key, jnp.zeros((1, model.size.context), jnp.int32)))
    return {name: value for name, value in variables.items() if name != "params"}


@functools.partial(jax.jit, static_argnums=0)
def _loss(model: Model, variables: Any, tokens: jax.Array, key: jax.Array, step: int) -> Any:
    rngs = {"sr_rng": jax.random.fold_in(key, step)}
    logits: Any = model.apply(variables, tokens[:, :-1], rngs=rngs)
    losses = optax.softmax_cross_entropy_with_integer_labels
    return losses(logits.astype(jnp.float32), tokens[:, 1:]).mean()


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _update(model: Model, variables: Any, moments: Any, rate: float, *given: Any) -> Any:
    loss, gradients = jax.value_and_grad(_loss, 1)(model, variables, *given)
    moves, moments = _OPTIMIZER.update(gradients["params"], moments)
    params = jax.tree.map(lambda p, move: p - rate * move, variables["params"], moves)
    # The rest of the gradient is the next delayed-scaling state.
    return te.update_collections({"params": params}, gradients), moments, loss


class Trainer:
    def __init__(
        self, size: Size, seed: int, precision: str, recipe: Recipe | None, emulate: bool
    ) -> None:
        self._model, self._key = Model(size, jnp.dtype(precision)), jax.random.key(seed)
        self._recipe, self._emulate = recipe, emulate
        params = _parameters(size, seed)
        with self._autocast():
            self._variables = {"params": params, **_state(self._model, self._key)}
        self._moments = _OPTIMIZER.init(params)

    def _autocast(self, quantized: bool = True) -> Any:
        enabled = quantized and self._recipe is not None
        return te.autocast(enabled, self._recipe if enabled else None, emulate=self._emulate)

    def step(self, batch: Any, step: int) -> float:
        model, rate = self._model, self._model.size.rate(step)
        with self._autocast():
            self._variables, self._moments, loss = _update(
                model, self._variables, self._moments, rate, batch, self._key, step
            )
        return float(loss)

    def loss(self, batch: Any, quantized: bool = True) -> float:
        variables = self._variables if quantized else {"params": self._variables["params"]}
        with self._autocast(quantized):
            return float(_loss(self._model, variables, batch, self._key, 0))
