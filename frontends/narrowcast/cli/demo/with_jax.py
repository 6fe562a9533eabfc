"""The demo's model and training loop, in JAX."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import narrowcast.jax as te
from narrowcast.cli.demo.task import ADAM_BETAS, CLIP_NORM, INIT_STD, SEED, VOCABULARY, Size
from narrowcast.recipe import Recipe

_init = nn.initializers.normal(INIT_STD)


class Model(nn.Module):
    """The embeddings and the head stay in high precision, as is usual."""

    size: Size
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width = self.size.width
        x = nn.Embed(VOCABULARY, width, embedding_init=_init)(tokens)
        x = (x + self.param("positions", _init, (self.size.context, width))).astype(self.dtype)
        for _ in range(self.size.layers):
            x = te.flax.TransformerLayer(
                width,
                4 * width,
                self.size.heads,
                mha_kernel_init=_init,
                mlp_kernel_init=_init,
                enable_relative_embedding=False,
                scale_attn_logits=True,
                scaled_query_init=False,
            )(x, deterministic=True)
        head = nn.Dense(VOCABULARY, use_bias=False, kernel_init=_init, dtype=self.dtype)
        return head(te.flax.LayerNorm()(x))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _initial(model: Model, key: jax.Array, params: bool) -> Any:
    """The parameters, or all else. Apart, the parameters are compiled once for both runs."""
    variables = nn.unbox(model.init(key, jnp.zeros((1, model.size.context), jnp.int32)))
    return {name: value for name, value in variables.items() if (name == "params") == params}


def train(
    size: Size, text: bytes, precision: str, recipe: Recipe | None, emulate: bool
) -> Iterator[float]:
    model, key = Model(size, jnp.dtype(precision)), jax.random.key(SEED)
    optimizer = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.scale_by_adam(*ADAM_BETAS))
    quantized = functools.partial(te.autocast, recipe is not None, recipe, emulate=emulate)

    def loss_of(variables: Any, tokens: jax.Array, step: int) -> Any:
        logits: Any = model.apply(
            variables, tokens[:, :-1], rngs={"sr_rng": jax.random.fold_in(key, step)}
        )
        return optax.softmax_cross_entropy_with_integer_labels(
            logits.astype(jnp.float32), tokens[:, 1:]
        ).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(variables: Any, moments: Any, tokens: jax.Array, step: int, rate: float) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(variables, tokens, step)
        moves, moments = optimizer.update(gradients["params"], moments)
        params = jax.tree.map(lambda p, move: p - rate * move, variables["params"], moves)
        # The rest of the gradient is the next delayed-scaling state.
        return te.update_collections({"params": params}, gradients), moments, loss

    variables = _initial(model, key, True)
    with quantized():
        variables |= _initial(model, key, False)
    moments = optimizer.init(variables["params"])
    for step, tokens in enumerate(size.batches(text)):
        with quantized():
            variables, moments, loss = update(variables, moments, tokens, step, size.rate(step))
        yield float(loss)
