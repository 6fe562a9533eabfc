"""FP8 and FP4 training for PyTorch and JAX, on NVIDIA and AMD GPUs.

The layers are in `narrowcast.torch` and `narrowcast.jax`. Importing this package loads neither
framework, and touches no GPU.
"""

import importlib
from types import ModuleType

from narrowcast import recipe
from narrowcast._capabilities import capabilities
from narrowcast._launch import launch
from narrowcast._quantize import quantize
from narrowcast_backends.dispatch import FallbackWarning
from narrowcast_core.cast import Cast
from narrowcast_core.quantized import Quantized

__version__ = "0.1.0"
__all__ = ["Cast", "FallbackWarning", "Quantized", "capabilities", "launch", "quantize", "recipe"]


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "jax", "interop"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
