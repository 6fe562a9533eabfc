"""The contexts and capability queries, under Transformer Engine's names."""

from typing import Any

from narrowcast._capabilities import compute_capability, query
from narrowcast.torch import _context
from narrowcast.torch._autocast import active_key, autocast, fp8_autocast, get_default_recipe
from narrowcast.torch._host import capabilities
from narrowcast.torch._model_init import STORING, fp8_model_init, quantized_model_init
from narrowcast_core.custom import QuantizerRole
from narrowcast_core.plan import Recipe

__all__ = [
    "FP8GlobalStateManager",
    "QuantizerRole",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "get_device_compute_capability",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]

is_bf16_available = query(capabilities, "bf16")
is_fp8_available = query(capabilities, "current")
is_fp8_block_scaling_available = query(capabilities, "block")
is_mxfp8_available = query(capabilities, "mxfp8")
is_nvfp4_available = query(capabilities, "nvfp4")


def check_fp8_support() -> tuple[bool, str]:
    """Whether FP8 is native here, and why not."""
    return is_fp8_available(True)


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    """Whether 128-block FP8 is native here, and why not."""
    return is_fp8_block_scaling_available(True)


def check_mxfp8_support() -> tuple[bool, str]:
    """Whether MXFP8 is native here, and why not."""
    return is_mxfp8_available(True)


def check_nvfp4_support() -> tuple[bool, str]:
    """Whether NVFP4 is native here, and why not."""
    return is_nvfp4_available(True)


def get_device_compute_capability() -> tuple[int, int]:
    """(major, minor) of the current GPU; (0, 0) without one."""
    return compute_capability(capabilities().arch)


class FP8GlobalStateManager:
    """A view of this thread's `autocast`. Its availability queries give `(bool, reason)`."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        """Whether a layer that ran now would be under a recipe."""
        return active_key() is not None

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """The recipe in force, or else the default one."""
        return _context.current().recipe or get_default_recipe()

    @staticmethod
    def get_fp8_group() -> Any:
        """The `amax_reduction_group` in force."""
        return _context.current().group

    @staticmethod
    def with_fp8_parameters() -> bool:
        """Whether this is inside an enabled `quantized_model_init`."""
        return STORING.get() is not None

    @staticmethod
    def reset() -> None:
        """Leaves any open `autocast`, without moving its scales."""
        _context.reset()
