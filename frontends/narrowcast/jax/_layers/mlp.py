"""The norm and the two linear layers of a transformer's MLP."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.nn import initializers

from narrowcast.jax._layers import axes, shards
from narrowcast.jax._layers.base import Axes, Initializer, Parameter, Parts
from narrowcast.jax._layers.dense import refuse_low_rank
from narrowcast.jax._layers.dropout import dropout
from narrowcast.jax._layers.kernels import kernel, kernel_initializer, side_by_side
from narrowcast.jax._layers.norm import Normed, check_norm_type, with_norm
from narrowcast.jax._logical import resolve
from narrowcast.jax._overlap import (
    NOT_OVERLAPPED,
    CollectiveOp,
    CollectiveOpSet,
    noop_collective_op_set,
    pair,
)
from narrowcast.jax._quantized import dequantized
from narrowcast.jax.activation import activation
from narrowcast.jax.dense import dense
from narrowcast.jax.layernorm_dense import layernorm_dense
from narrowcast.jax.layernorm_mlp import layernorm_mlp
from narrowcast_core.attention.call import check_dropout
from narrowcast_core.checks import check_defaults, check_size
from narrowcast_core.collectives import Group
from narrowcast_core.host import Array
from narrowcast_core.numerics.activations import CURVES, from_branches

Activations = Sequence[str | Callable[[Array], Array]]


def _function(branch: Any) -> Callable[[Array], Array]:
    if isinstance(branch, str) and branch in CURVES:
        return lambda x: activation(x[..., None, :], (branch,))
    function = getattr(jax.nn, branch, None) if isinstance(branch, str) else branch
    if not callable(function):
        raise ValueError(
            f"each activation must be one of {', '.join(map(repr, CURVES))}, a name in jax.nn, or "
            f"a function; got {branch!r}"
        )
    return function  # type: ignore[no-any-return]


@dataclass(eq=False, repr=False)
class _IntermediateDim:
    intermediate_dim: int = 2048


@dataclass(eq=False, repr=False)
class LayerNormMLP(Normed, _IntermediateDim):
    """A norm and a two-layer perceptron, fused. It gives the result, and the norm's or None.

    Its parameters are the norm's, `wi_kernel` `[H, n, F]` and `wi_bias` `[n, F]` for n activations,
    and `wo_kernel` `[F, H]` and `wo_bias`. Inside a `shard_map` over the `MeshResource`'s tensor
    axis, each device has its part of F, and the layer sums their results.

    Attributes:
        enable_layernorm: False leaves the norm out.
        return_layernorm_output: gives the norm's result too, which must then be written to memory.
        activations: the branches, which are multiplied. SwiGLU is `("silu", "linear")`, in either
            order, with slice 0 as the gate. Any name in `jax.nn` or function works too, unfused.
        activation_params: `limit`, `alpha` and `glu_linear_offset`, for the clamped activations.
        intermediate_dropout_rate: after the activation, which is then not fused.
        intermediate_hidden_dropout_dims: the axes along which the dropout mask is shared.
        layernorm_input_axes: logical names of the input and the result, applied as constraints.
        dot_1_input_axes, dot_2_input_axes: the same for what each product reads.
        collective_op_sets, transpose_batch_sequence: as for `layernorm_mlp`.
        ffn2_ckpt_name: the result's name, for a checkpoint policy.
    """

    kernel_init: Initializer | None = None
    kernel_axes_1: Axes = ("embed", "act", "mlp")
    kernel_axes_2: Axes = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = initializers.zeros
    bias_axes_1: Axes = ("act", "mlp")
    bias_axes_2: Axes = ("embed",)
    return_layernorm_output: bool = False
    activations: Activations = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_1_input_axes: Axes | None = None
    dot_2_input_axes: Axes | None = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set,) * 2

    _products = "_0", "_1"

    def __post_init__(self) -> None:
        refuse_low_rank(self)
        check_defaults("LayerNormMLP", ffn1_ckpt_name=(self.ffn1_ckpt_name, "ffn1"))
        check_size("intermediate_dim", self.intermediate_dim)
        check_norm_type(self.layernorm_type)
        pair(self.collective_op_sets)
        check_dropout("intermediate_dropout_rate", self.intermediate_dropout_rate)
        if not isinstance(self.activations, tuple | list) or not self.activations:
            raise ValueError(
                f"activations must be a tuple, such as ('silu', 'linear'); got {self.activations!r}"
            )
        branches = self._branches()
        if self._fusible():
            from_branches(branches, self.activation_params)
        else:
            check_defaults(f"{branches}", activation_params=(self.activation_params or None, None))
            for branch in branches:
                _function(branch)

    def _branches(self) -> tuple[Any, ...]:
        given = tuple(x.lower() if isinstance(x, str) else x for x in self.activations)
        return given[::-1] if given[0] == "linear" else given

    def _fusible(self) -> bool:
        branches = self._branches()
        return len(branches) <= 2 and all(isinstance(x, str) and x in CURVES for x in branches)

    def _dropout_stream(self) -> str | None:
        return self.intermediate_dropout_rng_name if self.intermediate_dropout_rate else None

    def _parts(self, width: int) -> Parts:
        n, inner = len(self.activations), self.intermediate_dim
        each = kernel_initializer(self.kernel_init)
        first = kernel((width,), (n, inner), side_by_side(*[each] * n), self.kernel_axes_1)
        group = shards.tensor_group()
        shards.share("intermediate_dim", inner, group)
        parts = self._norm_parts(width) | {
            "wi_kernel": shards.cut(first, -1, group),
            "wo_kernel": shards.cut(Parameter((inner, width), each, self.kernel_axes_2), 0, group),
        }
        if self.use_bias:
            bias = Parameter((n, inner), self.bias_init, self.bias_axes_1)
            parts["wi_bias"] = shards.cut(bias, -1, group)
            parts["wo_bias"] = Parameter((width,), self.bias_init, self.bias_axes_2)
        return parts

    def _kernels(self) -> dict[str, int]:
        return {"wi_kernel": 1, "wo_kernel": 1}

    def _activate(self, x: Array) -> Array:
        if self._fusible():
            return activation(x, self._branches(), self.activation_params)
        results = (_function(branch)(x[..., i, :]) for i, branch in enumerate(self._branches()))
        return functools.reduce(operator.mul, results).astype(x.dtype)

    def _collectives(self) -> tuple[Sequence[CollectiveOpSet], Group | None]:
        """Those of the products, and the devices whose results they leave to be summed."""
        sets, group = self.collective_op_sets, shards.tensor_group()
        if group is None:
            return sets, None
        if any(group.name in (entry or ()) for entry in resolve(self.layernorm_input_axes)[:-1]):
            sets = NOT_OVERLAPPED if sets[0].forward is CollectiveOp.NONE else sets
        scatters = shards.sequence_group(sets[1].forward is not CollectiveOp.NONE)
        return sets, None if scatters else group

    def _kernel_axes(self) -> tuple[Axes, Axes]:
        """Inside `shard_map`, they tell the products which of their axes is split."""
        first, second = self.kernel_axes_1 or (), self.kernel_axes_2 or ()
        if shards.tensor_group() is None:
            return first, second
        return (*(*first, None, None)[:2], axes.TENSOR), (axes.TENSOR, *second[1:])

    def __call__(
        self, inputs: Array, deterministic: bool | None = None, *, add_residual: bool = False
    ) -> tuple[Array, Array]:
        """`deterministic` turns dropout off. `add_residual` adds the input to the result, fused."""
        x, own, norm = self._begin(inputs, self.axis)
        (collectives, terms), names = self._collectives(), self._kernel_axes()
        way_out = "name that axis as tpsp_resource, and as SEQLEN_TP_AXES in layernorm_input_axes"
        shards.check_whole("the input", x, terms, way_out)
        kernels = own["wi_kernel"], own["wo_kernel"]
        biases = own.get("wi_bias"), shards.once(own.get("wo_bias"), terms)

        def finish(y: Array, add: bool) -> Array:
            y = shards.summed(y, terms)
            return checkpoint_name(dequantized(x) + y if add else y, self.ffn2_ckpt_name)

        sets = self._quantizers("_0"), self._quantizers("_1")
        key, returned = self._dropout_key(deterministic), self.return_layernorm_output
        shared: dict[str, Any] = {"sr_rng": self._sr_rng(), "return_layernorm_output": returned}
        shared |= norm | {"transpose_batch_sequence": self.transpose_batch_sequence}
        if key is None and self._fusible():
            result = layernorm_mlp(
                x,
                kernels=kernels,
                biases=biases,
                norm_input_axes=self.layernorm_input_axes,
                dot_1_input_axes=self.dot_1_input_axes,
                dot_2_input_axes=self.dot_2_input_axes,
                kernel_1_axes=names[0],
                kernel_2_axes=names[1],
                activation_type=self._branches(),
                activation_params=self.activation_params,
                collective_op_sets=collectives,
                quantizer_sets=sets,
                add_residual=add_residual and not terms,
                **shared,
            )
            y, normed = with_norm(result, returned)
            return finish(y, add_residual and bool(terms)), normed
        result = layernorm_dense(
            x,
            kernels[0],
            bias=biases[0],
            layernorm_input_axes=self.layernorm_input_axes,
            dot_input_axes=self.dot_1_input_axes,
            kernel_axes=names[0],
            collective_op_set=collectives[0],
            quantizer_set=sets[0],
            **shared,
        )
        y, normed = with_norm(result, returned)
        y = self._activate(checkpoint_name(y, self.ffn1_ckpt_name))
        if key is not None:
            rate, dims = self.intermediate_dropout_rate, self.intermediate_hidden_dropout_dims
            y = dropout(y, key, rate, dims, self.transpose_batch_sequence, inner=True)
        y = dense(
            y,
            kernels[1],
            biases[1],
            ((-1,), (0,)),
            input_axes=self.dot_2_input_axes,
            kernel_axes=names[1],
            output_axes=self.layernorm_input_axes,
            transpose_batch_sequence=self.transpose_batch_sequence,
            collective_op_set=collectives[1],
            quantizer_set=sets[1],
            sr_rng=self._sr_rng(),
        )
        return finish(y, add_residual), normed
