"""The layers as functions of bare tensors, under the recipe that is in force.

`owner` is the module that keeps the layer's delayed state. With a `split`, the tensors are this
rank's shards, and every rank of its group must make the same call.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from narrowcast.torch import _context, _dtensor, _linear, _norm, _splitting, _stand_ins, _watching
from narrowcast.torch._autocast import active_key, layer_key, state_width
from narrowcast.torch._names import is_named, needs_names, product_names
from narrowcast.torch._postponed import queue_of
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.module._microbatches import Microbatched
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor._tensor import QuantizedTensor, plain
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Arrays
from narrowcast_core.layers.fused import BIAS, MORE, W2, W
from narrowcast_core.layers.parallel import COLUMN, Split
from narrowcast_core.ops.prologue import MAX_OPERANDS


class Norm(NamedTuple):
    kind: str
    gain: Tensor | None
    shift: Tensor | None
    epsilon: float
    zero_centered: bool = False


def check_input(x: Tensor, features: int | None, parameter: Tensor | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor; got {type(x).__name__}")
    if x.dim() == 0 or (features is not None and x.shape[-1] != features):
        raise ValueError(
            f"the input's last axis must be in_features={features}; got shape {tuple(x.shape)}"
        )
    if parameter is not None and x.device != parameter.device:
        raise ValueError(
            f"the input is on {x.device} and the weight on {parameter.device}; move one with .to()"
        )


def output_dtype(x: Tensor, *weights: Tensor | None) -> torch.dtype:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.is_floating_point():
        return torch.get_autocast_dtype(device)
    for weight in weights:
        if weight is not None and weight.dtype != x.dtype:
            raise TypeError(
                f"the input is {x.dtype} and the weight {weight.dtype}; "
                "convert one with .to(), or use torch.autocast"
            )
    return x.dtype


def joined(parts: Sequence[Tensor] | None) -> Tensor | None:
    return None if parts is None else parts[0] if len(parts) == 1 else torch.cat(list(parts))


def quantized_output(owner: Scaled, y: Tensor, split: Split | None = None) -> Tensor:
    """`y` as the next layer would quantize it. With no recipe in force, it is left as it is."""
    key = active_key()
    if key is None:
        return y
    if isinstance(y, DTensor):
        raise UnsupportedError("fp8_output=True needs tp_group, not parallelize_module; drop it")
    sharded = split is not None and (split.mode == COLUMN or split.sequence)
    group = split.group if split and sharded else ()
    return _linear.as_input(keys_of(owner, key)[0], y, *group)  # type: ignore[no-any-return]


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Over the last axis. The gain and the shift may have a dtype of their own."""
    if isinstance(x, DTensor) or isinstance(norm.gain, DTensor):
        return _dtensor.normalize(normalize, x, norm)
    kind, gain, shift, epsilon, zero_centered = norm
    check_input(x, None if gain is None else gain.shape[0], gain)
    return _norm.normalize(plain(x), gain, shift, (kind, epsilon, zero_centered), output_dtype(x))  # type: ignore[no-any-return]


def dense(
    owner: Scaled,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    norm: Norm | None = None,
    *,
    keep_input: bool = False,
    first: bool | None = None,
    split: Split | None = None,
) -> Tensor:
    """`norm(x) @ w.T + bias`, where the parts of the weight, and of the bias, stack by rows."""
    if isinstance(x, DTensor) or isinstance(weights[0], DTensor):
        local = functools.partial(dense, owner, keep_input=keep_input, first=first)
        return _dtensor.dense(local, owner, x, weights, biases, norm)
    weights = _stand_ins.stacked(weights) if len(weights) > 1 else weights
    if len(weights) > 1 and any(isinstance(w, QuantizedTensor) for w in weights):
        # Each part has scales of its own.
        x = x if norm is None else normalize(x, norm)
        options: Any = {"keep_input": keep_input, "split": split}
        parts = [
            dense(owner, x, [w], None if biases is None else [biases[i]], **options)
            for i, w in enumerate(weights)
        ]
        return torch.cat(parts, -1)
    operands = _operands(x, weights, biases, None, None, norm)
    return _run(owner, (_settings(norm), None, False, keep_input), operands, first, split)


def mlp(
    owner: Scaled,
    x: Tensor,
    weights1: Sequence[Tensor],
    biases1: Sequence[Tensor] | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: str,
    norm: Norm | None = None,
    residual: bool = False,
    *,
    activation_params: tuple[tuple[str, float], ...] = (),
    first: bool | None = None,
    split: Split | None = None,
    second: Scaled | None = None,
) -> Tensor:
    """`dense`, the activation, and a second product. With `residual`, plus `x`.

    `second` is the second product's owner, if it has one of its own.
    """
    if isinstance(x, DTensor) or isinstance(weight2, DTensor):
        options: Any = {"activation_params": activation_params, "first": first, "second": second}
        local = functools.partial(mlp, owner, activation=activation, residual=residual, **options)
        return _dtensor.mlp(local, owner, x, (weights1, biases1), (weight2, bias2), norm)
    x = plain(x) if residual else x
    weights1 = _stand_ins.stacked(weights1) if len(weights1) > 1 else weights1
    operands = _operands(x, weights1, biases1, weight2, bias2, norm)
    fused = residual and output_dtype(x) == x.dtype  # Else the sum is promoted, as PyTorch does.
    links = _settings(norm), (activation, activation_params), fused, False
    y = _run(owner, links, operands, first, split, second)
    return x + y if residual and not fused else y


def _settings(norm: Norm | None) -> tuple[str, float, bool] | None:
    return None if norm is None else (norm.kind, norm.epsilon, norm.zero_centered)


def _operands(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    weight2: Tensor | None,
    bias2: Tensor | None,
    norm: Norm | None,
) -> Arrays:
    """In the core's order. The quantizer reads a few parts of one dtype where they lie."""
    w, *more = weights
    check_input(x, w.shape[1], w)
    if more and (len(weights) > MAX_OPERANDS or any(part.dtype != w.dtype for part in more)):
        w, more = torch.cat(list(weights)), []
    gain, shift = (None, None) if norm is None else (norm.gain, norm.shift)
    return x if norm is None else plain(x), w, joined(biases), weight2, bias2, gain, shift, *more


def keys_of(owner: Scaled, key: str, second: Scaled | None = None) -> tuple[str, ...]:
    """The recipe's key or, if the recipe goes by name, that of each of the layer's products."""
    if not key.endswith(_context.BY_NAME):
        return (key,)
    if not is_named(owner) and needs_names(key):
        raise ValueError(
            f"rules go by name, and this {type(owner).__name__} has none; give it a name=, or "
            "call narrowcast.torch.name_layers(model) to name each layer by its path"
        )
    keys = tuple(layer_key(key, name) for name in product_names(owner))
    return keys if second is None else keys + keys_of(second, key)


def state_of(owner: Scaled, second: Scaled | None, width: int, device: torch.device) -> Any:
    """The delayed state, if there is to be any. With two owners, the pair of theirs."""
    if not width:
        return None
    state = owner._state(width, device)
    return state if second is None else (state, second._state(width, device))


def calibration(
    owner: Scaled, device: torch.device, second: Scaled | None = None
) -> tuple[tuple[str, ...], Any] | None:
    """The recipe's keys and the layer's state, if it is to record amaxes in high precision."""
    key = _context.calibration
    if key is None or _context.replaying:
        return None
    return keys_of(owner, key, second), state_of(owner, second, state_width(key), device)


def _run(
    owner: Scaled,
    links: _linear.Links,
    operands: Arrays,
    first: bool | None,
    split: Split | None,
    second: Scaled | None = None,
) -> Tensor:
    if split is not None and split.sequence and split.mode == COLUMN:
        operands = plain(operands[0]), *operands[1:]  # Each rank's codes have scales of their own.
    x, w, w2, key = operands[0], operands[W], operands[W2], active_key()
    dtype = output_dtype(x, w, w2)
    keeper = owner if isinstance(owner, Microbatched) else None
    accumulations, ticket, cached = None, None, None
    stored = isinstance(w, QuantizedTensor) or isinstance(w2, QuantizedTensor)
    held = stored or isinstance(x, QuantizedTensor)
    if keeper is not None:
        accumulations, ticket, cached = keeper._begin(key, first, w, w2)
    # FSDP frees a weight until backward, so no codes of its size may be held in its place.
    parallel, queue = None if split is None else (*split.group, *split[1:]), queue_of(owner)
    links = *links, parallel, owner._is_fsdp_managed_module, queue is not None
    if key is None and (observed := calibration(owner, w.device, second)):
        _linear.observe(observed[0], links, operands, observed[1], dtype)
    stock = key is None and accumulations is None and links[0] is None and w2 is None
    if stock and not held and split is None and queue is None:
        whole: Any = joined((w, *operands[MORE:]))
        return torch.nn.functional.linear(x, whole, operands[BIAS])

    width = state_width(key) if key else 0
    state = state_of(owner, second, width, w.device)
    cache = key is not None and first is not None and cached is None
    if stored:
        cache, cached = False, None
    keys = keys_of(owner, key, second) if key else ()
    if split is not None and not is_tracing():
        seen = vars(owner).setdefault("_agreed", set())
        _splitting.check_call(seen, split, keys, operands, cached is not None)
    note = _watching.note(owner, second)
    y, codes = (_linear.layer if queue is None else _linear.eager_layer)(
        keys, links, operands, state, dtype, accumulations, ticket, cached, cache, held, queue, note
    )
    if keeper is not None and key and (used := codes or cached):
        keeper._keep_weights(key, used)
    return y  # type: ignore[no-any-return]
