"""Quantizer sets for the functional layers, and capability queries."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from narrowcast._capabilities import compute_capability, support
from narrowcast.jax import _state
from narrowcast.jax._autocast import active, for_layer, setting_for
from narrowcast.jax._host import capabilities
from narrowcast_core.checks import check_integer
from narrowcast_core.host import Array
from narrowcast_core.ops.grouped.slabs import MAX_GROUPS
from narrowcast_core.plan import Recipe, Setting

__all__ = [
    "QuantizerFactory",
    "QuantizerSet",
    "ScalingMode",
    "get_device_compute_capability",
    "is_fp8_available",
    "is_scaling_mode_supported",
    "noop_quantizer_set",
]


class _Quantizer(NamedTuple):
    scale: Array
    amax_history: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """A recipe, and its delayed state if it has any. A pytree whose gradient is its next value.

    `x`, `kernel` and `dgrad` each have a `scale` and an `amax_history`, or are None without state.
    """

    _setting: Setting | None = field(metadata={"static": True})
    _state: _state.State | None
    _name: str = field(default="", metadata={"static": True})

    def _quantizer(self, tensor: str) -> _Quantizer | None:
        if self._state is None:
            return None
        return _Quantizer(self._state[f"{tensor}_scale"], self._state[f"{tensor}_amax_history"])

    @property
    def x(self) -> _Quantizer | None:
        """The input's delayed state."""
        return self._quantizer("x")

    @property
    def kernel(self) -> _Quantizer | None:
        """The kernel's delayed state."""
        return self._quantizer("kernel")

    @property
    def dgrad(self) -> _Quantizer | None:
        """The delayed state of the result's gradient."""
        return self._quantizer("grad")


noop_quantizer_set = QuantizerSet(None, None)
"""Computes in high precision."""


class QuantizerFactory:
    """Makes the quantizer sets that the functional layers take."""

    @staticmethod
    def create_set(
        *,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
        emulate: bool = False,
        name: str | None = None,
    ) -> QuantizerSet:
        """A set for one layer. Without a recipe it takes that of `autocast`, or none outside it.

        `name` is the layer's, for rules, reports and profiles. With `n_groups` the set is for a
        grouped product, and any state has a row for each group.
        """
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string; got {name!r}")
        groups = () if n_groups is None else (check_integer("n_groups", n_groups, 1, MAX_GROUPS),)
        if fp8_recipe is None and active() is None:
            return noop_quantizer_set
        setting = for_layer(setting_for(fp8_recipe, emulate), name)
        state = (
            _state.initial(setting.plan.history.length, groups) if setting.plan.delayed else None
        )
        return QuantizerSet(setting, state, name or "")


class ScalingMode(enum.Enum):
    """Transformer Engine's names for kinds of recipe, for `is_scaling_mode_supported`."""

    NO_SCALING = enum.auto()
    DELAYED_TENSOR_SCALING = enum.auto()
    CURRENT_TENSOR_SCALING = enum.auto()
    MXFP8_1D_SCALING = enum.auto()
    NVFP4_1D_SCALING = enum.auto()
    NVFP4_2D_SCALING = enum.auto()


def is_scaling_mode_supported(scaling_mode: ScalingMode) -> tuple[bool, str]:
    """Whether the mode is native on the default device, and why not."""
    if not isinstance(scaling_mode, ScalingMode):
        raise TypeError(f"scaling_mode must be a ScalingMode; got {scaling_mode!r}")
    if scaling_mode is ScalingMode.NO_SCALING:
        return True, ""
    return support(capabilities(), scaling_mode.name.partition("_")[0].lower())


def is_fp8_available(
    scaling_mode: ScalingMode = ScalingMode.DELAYED_TENSOR_SCALING,
) -> tuple[bool, str]:
    """The older spelling of `is_scaling_mode_supported`."""
    return is_scaling_mode_supported(scaling_mode)


def get_device_compute_capability(gpu_id: int = 0) -> int:
    """90 for sm90; 0 without a GPU."""
    devices = jax.local_devices()
    check_integer("gpu_id", gpu_id, 0, len(devices) - 1)
    with jax.default_device(devices[gpu_id]):
        major, minor = compute_capability(capabilities().arch)
    return 10 * major + minor
