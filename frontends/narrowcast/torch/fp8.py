"""The older name of `narrowcast.torch.quantization`."""

from narrowcast.torch.quantization import *  # noqa: F403
from narrowcast.torch.quantization import __all__ as __all__
