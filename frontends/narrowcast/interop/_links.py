"""Which parameters and scales of a PyTorch layer are which of a Flax layer's."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast.jax._layers import dense, mlp, multi_head, norm, transformer
from narrowcast.jax.nnx import Linear
from narrowcast_core.numerics import activations

Path = tuple[str, ...]

_COUNTERPARTS: dict[type, tuple[type, ...]] = {
    te.Linear: (dense.DenseGeneral, Linear, norm.LayerNormDenseGeneral),
    te.LayerNorm: (norm.LayerNorm,),
    te.RMSNorm: (norm.LayerNorm,),
    te.LayerNormLinear: (norm.LayerNormDenseGeneral,),
    te.LayerNormMLP: (mlp.LayerNormMLP,),
    te.MultiheadAttention: (multi_head.MultiHeadAttention,),
    te.TransformerLayer: (transformer.TransformerLayer,),
}


class Link(NamedTuple):
    """Parameters that hold the same rows, once each side's are stacked.

    Args:
        summed: how many leading axes of the Flax ones are the input's; 0 for vectors.
        order: for each of Flax's rows, which of PyTorch's it is, unless that is the same.
        shift: what Flax's values have more, where only one side's gains are zero-centred.
    """

    tensors: list[Tensor]
    paths: list[Path]
    summed: int = 0
    order: Tensor | None = None
    shift: int = 0


class Scales(NamedTuple):
    """One of a PyTorch module's products, and the Flax layers that do its work."""

    module: Any
    product: int
    layers: list[Path]
    suffix: str = ""


def _where(path: Path) -> str:
    return f" in {'/'.join(path)}" if path else ""


def _made(child: Any) -> Any:
    return child.definition(**child.options)


@dataclass
class Pairing:
    """`differences` are options that change the results, but not what the parameters mean."""

    links: list[Link] = field(default_factory=list)
    scales: list[Scales] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def add(self, ours: Any, theirs: Any, path: Path = ()) -> None:
        """`ours` is the PyTorch module, and `theirs` the Flax module or its definition."""
        kinds = next((v for k, v in _COUNTERPARTS.items() if isinstance(ours, k)), None)
        if kinds is None:
            names = ", ".join(kind.__name__ for kind in _COUNTERPARTS)
            raise TypeError(
                f"the PyTorch layer must be one of narrowcast's {names}; got {type(ours)}"
            )
        if not isinstance(theirs, kinds):
            raise TypeError(
                f"a {type(ours).__name__} goes with narrowcast's {kinds[0].__name__}, from Linen "
                f"or NNX; got {type(theirs)}"
            )
        if isinstance(ours, te.TransformerLayer):
            self._block(ours, theirs)
        elif isinstance(ours, te.MultiheadAttention):
            self._attention(ours, theirs, path)
        elif isinstance(ours, te.LayerNormMLP):
            self._mlp(ours, theirs, path)
        elif isinstance(ours, te.LayerNorm | te.RMSNorm):
            self._norm(ours, ours.weight, ours.bias, theirs, path)
        else:
            self._projection(ours, {path: theirs})

    def _compare(self, path: Path, name: str, ours: object, theirs: object, vital: bool) -> None:
        if ours != theirs:
            text = f"{name}{_where(path)} is {ours!r} in PyTorch and {theirs!r} in Flax"
            if vital:
                raise ValueError(f"the layers do not match: {text}")
            self.differences.append(text)

    def _norm(self, ours: Any, gain: Tensor, shift: Tensor | None, theirs: Any, path: Path) -> None:
        kind = "rmsnorm" if shift is None else "layernorm"
        self._compare(path, "the norm", kind, theirs.layernorm_type, True)
        self._compare(path, "the norm's axes", gain.dim(), 1, True)
        self._compare(path, "the norm's epsilon", ours.eps, theirs.epsilon, False)
        offset = int(ours.zero_centered_gamma) - int(theirs.zero_centered_gamma)
        self.links.append(Link([gain], [(*path, "scale")], shift=offset))
        if shift is not None:
            self.links.append(Link([shift], [(*path, "ln_bias")]))

    def _fused_norm(self, ours: Any, theirs: Any, path: Path) -> None:
        has = hasattr(ours, "layer_norm_weight")
        self._compare(path, "having a norm", has, getattr(theirs, "enable_layernorm", False), True)
        if has:
            self._norm(ours, ours.layer_norm_weight, ours.layer_norm_bias, theirs, path)

    def _projection(self, ours: Any, layers: dict[Path, Any], order: Tensor | None = None) -> None:
        """The first of `layers` holds any norm."""
        path, first = next(iter(layers.items()))
        self._fused_norm(ours, first, path)
        self._compare(path, "depth_scaling", None, getattr(first, "depth_scaling", None), False)
        (weights, biases), summed = ours._parts(), first._kernels()["kernel"]
        self.links.append(Link(weights, [(*path, "kernel") for path in layers], summed, order))
        if biases:
            self.links.append(Link(biases, [(*path, "bias") for path in layers], 0, order))
        self.scales.append(Scales(ours, 0, list(layers)))

    def _mlp(self, ours: Any, theirs: Any, path: Path) -> None:
        """Both frameworks hold the branch that is activated first."""
        own = activations.from_name(ours.activation, dict(ours._activation_params))
        branches = theirs._branches()
        if theirs._fusible():
            same = own == activations.from_branches(branches, theirs.activation_params)
            self._compare(
                path, "the activation", branches if same else ours.activation, branches, True
            )
        else:
            self._compare(path, "the number of branches", own.branches, len(branches), True)
            self._compare(path, "the activation", ours.activation, branches, False)
        self._fused_norm(ours, theirs, path)
        for product, name in enumerate(("wi", "wo")):
            weight, bias = (getattr(ours, f"fc{product + 1}_{part}") for part in ("weight", "bias"))
            self.links.append(Link([weight], [(*path, f"{name}_kernel")], 1))
            if ours.use_bias:
                self.links.append(Link([bias], [(*path, f"{name}_bias")]))
            self.scales.append(Scales(ours, product, [path], f"_{product}"))

    def _attention(self, ours: Any, theirs: Any, path: Path) -> None:
        heads, cross = ours._heads, ours.attention_type == "cross"
        self._compare(path, "(heads, groups, head size)", heads[:3], theirs._heads()[:3], True)
        self._compare(path, "qk_norm_type", ours.q_norm and type(ours.q_norm).__name__, None, True)
        self._compare(path, "scale_attn_logits", True, bool(theirs.scale_attn_logits), False)
        core = ours.core_attention
        self._compare(path, "softmax_type", core.softmax_type, theirs.softmax_type, True)
        if core.softmax_offset is not None:
            offset = *path, "core_attention", "softmax_offset"
            self.links.append(Link([core.softmax_offset], [offset]))
        parts = theirs._parts(ours.hidden_size, ours.hidden_size if cross else None)

        def layers(*names: str) -> dict[Path, Any]:
            return {(*path, name): _made(parts[name]) for name in names if name in parts}

        def order(module: Any) -> Tensor:
            packed = heads.unpack(torch.arange(module.out_features), with_queries=not cross)
            return torch.cat([part.flatten() for part in packed])

        first, memory = getattr(ours, ours._first), ("kv", "key", "value")
        if cross:
            self._projection(first, layers("query"))
            self._projection(ours.key_value, layers(*memory), order(ours.key_value))
        else:
            self._projection(first, layers("qkv", "query", *memory), order(first))
        self._projection(ours.proj, layers("out"))

    def _block(self, ours: Any, theirs: Any) -> None:
        self._compare((), "layer_type", ours.layer_type, theirs.layer_type.value, True)
        self._compare(
            (), "enable_relative_embedding", False, theirs.enable_relative_embedding, True
        )
        self._compare((), "output_layernorm", ours.output_layernorm, theirs.output_layernorm, True)
        self._compare((), "parallel_attention_mlp", ours.parallel_attention_mlp, False, False)
        option = "apply_residual_connection_post_layernorm"
        self._compare((), option, getattr(ours, option), getattr(theirs, option), False)
        children = {
            theirs._attention_name: "self_attention",
            "encoder_decoder_attention": "inter_attention",
            "mlp": "layernorm_mlp",
            "output_layernorm": "layernorm",
        }
        for name, part in theirs._parts(None).items():
            self.add(getattr(ours, children[name]), _made(part), (name,))
