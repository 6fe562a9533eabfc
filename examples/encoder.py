"""Trains a small encoder to tell grammatical sentences from others (CoLA), on all local devices."""

import argparse
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import narrowcast.jax as te
from narrowcast import recipe
from narrowcast.jax.quantize import ScalingMode, is_scaling_mode_supported

RECIPES = {
    "bf16": (None, ScalingMode.NO_SCALING),
    "delayed": (recipe.DelayedScaling(), ScalingMode.DELAYED_TENSOR_SCALING),
    "current": (recipe.Float8CurrentScaling(), ScalingMode.CURRENT_TENSOR_SCALING),
    "mxfp8": (recipe.MXFP8BlockScaling(), ScalingMode.MXFP8_1D_SCALING),
    "nvfp4": (recipe.NVFP4BlockScaling(), ScalingMode.NVFP4_1D_SCALING),
}
LENGTH = 32
TOKEN = re.compile(r"\w+(?=n't)|n't|'\w+|\w+(?:-\w+)*|\S")
"""A word, the end of a contraction, or a punctuation mark."""
OPTIMIZER = optax.adamw(1e-4)


class Sentences(NamedTuple):
    tokens: Any
    """`[n, LENGTH]`, with 0 for padding."""
    labels: Any

    def batches(self, order: Any, size: int) -> Iterator["Sentences"]:
        """Only whole ones."""
        for rows in order[: len(order) // size * size].reshape(-1, size):
            yield Sentences(self.tokens[rows], self.labels[rows])


def read(path: Path, vocabulary: dict[str, int]) -> Sentences:
    """Adds the file's new words to `vocabulary`."""
    try:
        rows = [line.split("\t") for line in path.read_text("utf-8-sig").splitlines() if line]
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: --data must be a folder with CoLA's raw {path.name}: {error}")
    tokens = np.zeros((len(rows), LENGTH), np.int32)
    for i, row in enumerate(rows):
        if len(row) != 4 or row[1] not in ("0", "1"):
            sys.exit(f"error: {path} needs a source, 0 or 1, a mark and a sentence; got {row}")
        words = TOKEN.findall(row[3])[:LENGTH]
        tokens[i, : len(words)] = [vocabulary.setdefault(w, len(vocabulary) + 1) for w in words]
    return Sentences(tokens, np.array([int(row[1]) for row in rows], np.int32))


class Encoder(nn.Module):
    words: int
    sequence_parallel: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, deterministic: bool = False) -> jax.Array:
        padding = tokens == 0
        mask = (padding[:, None, :, None] | padding[:, None, None, :]).astype(jnp.uint8)
        x = nn.Embed(self.words, 256, dtype=jnp.bfloat16)(tokens)
        x = te.flax.TransformerLayer(
            hidden_size=256,
            mlp_hidden_size=1024,
            num_attention_heads=8,
            hidden_dropout=0.1,
            attention_dropout=0.1,
            layer_type=te.flax.TransformerLayerType.ENCODER,
            self_attn_mask_type="padding",
            enable_relative_embedding=False,
            enable_sequence_parallel=self.sequence_parallel,
        )(x, attention_mask=mask, deterministic=deterministic)
        x = x.reshape(len(x), -1)
        x = te.flax.DenseGeneral(256, kernel_axes=("nvte_w_fsdp", "nvte_w_tp"))(x)
        x = te.flax.DenseGeneral(256, kernel_axes=("nvte_w_tp", "nvte_w_fsdp"))(x)
        return nn.Dense(2)(x)


def score(model: Encoder, variables: Any, batch: Sentences, rngs: Any = None) -> tuple[Any, Any]:
    """Each sentence's loss, and whether it was judged right. Without `rngs` nothing is dropped."""
    logits: Any = model.apply(variables, batch.tokens, deterministic=rngs is None, rngs=rngs)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return losses, logits.argmax(-1) == batch.labels


def train_step(model: Encoder, state: Any, batch: Sentences, key: jax.Array) -> Any:
    def loss(variables: Any) -> Any:
        rngs = dict(zip(("dropout", "sr_rng"), jax.random.split(key), strict=True))
        losses, right = score(model, variables, batch, rngs)
        return losses.mean(), (losses, right)

    variables, moments = state
    gradients, scores = jax.grad(loss, has_aux=True)(variables)
    updates, moments = OPTIMIZER.update(gradients["params"], moments, variables["params"])
    params = optax.apply_updates(variables["params"], updates)
    # The "gradient" of delayed scaling's state is its next value.
    return (te.update_collections({**gradients, "params": params}, variables), moments), scores


def train(arguments: argparse.Namespace, mesh: jax.sharding.Mesh) -> None:
    vocabulary: dict[str, int] = {}
    training, validation = (
        read(arguments.data / f"in_domain_{part}.tsv", vocabulary) for part in ("train", "dev")
    )
    size, count, held_out = arguments.batch_size, len(training.labels), len(validation.labels)
    if size > count or not held_out:
        sys.exit(
            f"error: needs {size} sentences to train on and 1 more; got {count} and {held_out}"
        )
    model = Encoder(len(vocabulary) + 1, arguments.sequence_parallel)
    key, first = jax.random.key(arguments.seed), next(training.batches(np.arange(count), size))

    def initialize() -> Any:
        rngs = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        variables = model.init(rngs, first.tokens)
        return variables, OPTIMIZER.init(variables["params"])

    rules = te.flax.extend_logical_axis_rules(())
    layout = nn.logical_to_mesh_sharding(
        nn.get_partition_spec(jax.eval_shape(initialize)), mesh, rules
    )
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    with nn.logical_axis_rules(rules):
        state = jax.jit(initialize, out_shardings=layout)()
        step = jax.jit(
            functools.partial(train_step, model),
            in_shardings=(layout, by_row, None),
            out_shardings=(layout, None),
            donate_argnums=0,
        )
        evaluate = jax.jit(functools.partial(score, model), in_shardings=(layout[0], by_row))
        formats = set(re.findall(r"\bf[48]_e\w+", str(step.trace(state, first, key).jaxpr)))
        print(f"mesh {dict(mesh.shape)}, narrow formats: {' '.join(sorted(formats)) or 'none'}")

        shuffler = np.random.default_rng(arguments.seed)
        for epoch in range(1, arguments.epochs + 1):
            scores = []
            for batch in training.batches(shuffler.permutation(count), size):
                key, now = jax.random.split(key)
                state, result = step(state, batch, now)
                scores.append(result)
            loss, accuracy = np.hstack(jax.device_get(scores)).mean(1)
            print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.4f}", flush=True)

        order = np.arange(held_out + size - 1) % held_out  # Repeats fill the last batch.
        scores = [evaluate(state[0], batch) for batch in validation.batches(order, size)]
        loss, accuracy = np.hstack(jax.device_get(scores))[:, :held_out].mean(1)
        print(f"validation: loss {loss:.4f}, accuracy {accuracy:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a folder with in_domain_{train,dev}.tsv")
    add("--recipe", choices=RECIPES, default="delayed", help="(default: %(default)s)")
    add("--emulate", action="store_true", help="allow a recipe that is not native on this GPU")
    add("--epochs", type=int, default=5, help="(default: %(default)s)")
    add("--batch-size", type=int, default=512, help="over all devices (default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    add("--tensor", type=int, default=1, choices=(1, 2, 4, 8), help="devices that split a layer")
    add("--sequence-parallel", action="store_true", help="those also split the norms' tokens")
    add("--fsdp", action="store_true", help="split the kernels among the data-parallel devices")
    arguments = parser.parse_args()

    devices, tensor, size = jax.local_device_count(), arguments.tensor, arguments.batch_size
    if devices % tensor:
        parser.error(f"--tensor {tensor} must divide the number of devices, {devices}")
    if size < 1 or size % (devices // tensor):
        parser.error(f"--batch-size must be a positive multiple of {devices // tensor}; got {size}")
    if arguments.epochs < 1 or arguments.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    if arguments.sequence_parallel and tensor == 1:
        parser.error("--sequence-parallel needs --tensor 2 or more")
    chosen, mode = RECIPES[arguments.recipe]
    native, reason = is_scaling_mode_supported(mode)
    if not native and not arguments.emulate and jax.default_backend() != "cpu":
        parser.error(f"{reason}; choose another --recipe, or pass --emulate")

    shape, names = (devices // tensor, tensor), ("data", "model")
    mesh = jax.make_mesh(shape, names, (AxisType.Auto,) * 2, devices=jax.local_devices())
    roles = {
        "fsdp_resource" if arguments.fsdp else "dp_resource": "data",
        "tpsp_resource" if arguments.sequence_parallel else "tp_resource": "model",
    }
    resource = te.MeshResource(**roles)
    with jax.set_mesh(mesh), te.autocast(bool(chosen), chosen, resource, emulate=arguments.emulate):
        train(arguments, mesh)


if __name__ == "__main__":
    main()
