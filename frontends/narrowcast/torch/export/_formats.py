"""The checkpoint formats that inference engines read: their tensors, and their configs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Arrays
from narrowcast_core.plan import Recipe, check_recipe
from narrowcast_core.recipes import RECIPES

TRANSFORMERS, VLLM, COMPRESSED, MODELOPT = "transformers", "vllm", "compressed-tensors", "modelopt"
LAYOUTS = {
    "block": (TRANSFORMERS, VLLM),
    "tensor": (TRANSFORMERS, VLLM),
    "row": (COMPRESSED,),
    "mxfp8": (COMPRESSED, MODELOPT),
    "nvfp4": (COMPRESSED, MODELOPT),
}
"""By scheme. The first is the default: the other reader takes it too, or refuses it aloud."""

BLOCK = 128
_SCHEMES = {
    ("e4m3", (BLOCK, BLOCK), "fp32", None): "block",
    ("e4m3", (0, 0), "fp32", None): "tensor",
    ("e4m3", (1, 0), "fp32", None): "row",
    ("e4m3", (1, 32), "e8m0", None): "mxfp8",
    ("e4m3", (32, 32), "e8m0", None): "mxfp8",
    ("e2m1", (1, 16), "nvfp4", None): "nvfp4",
    ("e2m1", (16, 16), "nvfp4", None): "nvfp4",
}
_GROUPS = {"mxfp8": 32, "nvfp4": 16}
_COMPRESSED: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "row": ("float-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "mxfp8": ("mxfp8-quantized", {"strategy": "group", "scale_dtype": "torch.uint8"}, {}),
    # Its inputs stay as they are, since their tensor scale would need calibrating.
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
        None,
    ),
}
"""By scheme: compressed-tensors' name for it, its weights' settings, and how its inputs' differ."""


def _scheme(cast: Cast) -> str | None:
    return _SCHEMES.get(cast.storage("fnuz"))  # type: ignore[arg-type]


def check_rounding(cast: Cast) -> Cast:
    if cast.stochastic:
        raise UnsupportedError("weights that are rounded at random have no fixed codes to export")
    return cast


def weight_cast(recipe: Recipe | str) -> Cast:
    """As the recipe states it, before any architecture has made it FNUZ."""
    return check_rounding(named_recipe(recipe).plan()._forward.rhs)


def named_recipe(recipe: Recipe | str) -> Recipe:
    if not isinstance(recipe, str):
        return check_recipe(recipe)
    if recipe not in RECIPES:
        raise ValueError(f"recipe must be a recipe or one of {', '.join(RECIPES)}; got {recipe!r}")
    return RECIPES[recipe]


class Format(NamedTuple):
    """How weights are scaled, and whose names and config say so."""

    scheme: str
    layout: str

    @staticmethod
    def of(cast: Cast, layout: str | None, label: str) -> "Format":
        if (scheme := _scheme(cast)) is None:
            known = [name for name in RECIPES if _scheme(weight_cast(name))]
            raise UnsupportedError(
                f"{label} has no checkpoint layout that inference engines are known to read "
                f"(its weights are {cast.format} in blocks of {cast.block}); "
                f"those that have one are {', '.join(known)}"
            )
        if layout is not None and layout not in LAYOUTS[scheme]:
            listed = " or ".join(map(repr, LAYOUTS[scheme]))
            raise ValueError(f"with {label}, the layout must be {listed}; got {layout!r}")
        return Format(scheme, layout or LAYOUTS[scheme][0])

    def obstacle(self, cols: int) -> str | None:
        """Why a weight of this width has no place in the format."""
        group = _GROUPS.get(self.scheme, 1)
        return f"its {cols} inputs do not fill blocks of {group}" if cols % group else None

    def tensors(
        self, module: str, cast: Cast, stored: Arrays, cols: int
    ) -> Iterator[tuple[str, Tensor]]:
        """A weight's names and tensors, from the arrays that `Cast.stored` describes."""
        codes, scale, tensor_scale = stored
        codes = codes[:, : cols * cast.element.bits // 8].contiguous()
        if self.scheme in _GROUPS:  # A square block's scale is repeated for each of its rows.
            scale = scale[:, None, : cols // cast.block[1]].expand(-1, cast.block[0], -1)
            scale = scale.flatten(0, 1)[: len(codes)].contiguous()
        if self.scheme == "block":
            found = {"weight": codes, "weight_scale_inv": scale}
        elif self.scheme == "tensor":
            name = "weight_scale" if self.layout == VLLM else "weight_scale_inv"
            found = {"weight": codes, name: scale.reshape(())}
        elif self.scheme in ("row", "mxfp8"):
            found = {"weight": codes, "weight_scale": scale}
        elif self.layout == MODELOPT:
            found = {
                "weight": codes,
                "weight_scale": scale.view(torch.float8_e4m3fn),
                "weight_scale_2": tensor_scale.reshape(()),
            }
        else:
            found = {
                "weight_packed": codes,
                "weight_scale": scale.view(torch.float8_e4m3fn),
                "weight_global_scale": HOST.divide(1.0, tensor_scale),
            }
        return ((f"{module}.{name}" if module else name, tensor) for name, tensor in found.items())

    def config(self, left: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config`. `left` are the whole names of the unquantized layers."""
        if self.layout == MODELOPT:
            return {
                "quant_method": MODELOPT,
                "quant_algo": "MXFP8" if self.scheme == "mxfp8" else "W4A16_NVFP4",
                "group_size": _GROUPS[self.scheme],
                "ignore": list(left),
            }
        if self.layout == COMPRESSED:
            return self._compressed_config(left)
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [BLOCK, BLOCK] if self.scheme == "block" else None,
            "modules_to_not_convert": list(left),
            "ignored_layers": list(left),
        }

    def _compressed_config(self, left: Sequence[str]) -> dict[str, Any]:
        name, weights, inputs = _COMPRESSED[self.scheme]
        size = _GROUPS.get(self.scheme)
        elements = {"type": "float", "num_bits": 8, "symmetric": True, "group_size": size} | weights
        group = {
            "targets": ["Linear"],
            "weights": elements | {"dynamic": False},
            "input_activations": None if inputs is None else elements | inputs | {"dynamic": True},
        }
        return {
            "quant_method": COMPRESSED,
            "format": name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(left),
        }
