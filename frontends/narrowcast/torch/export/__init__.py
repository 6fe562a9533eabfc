"""Quantized checkpoints for inference engines: writing them, loading them, and live refits."""

from narrowcast.torch.export._cautions import ExportWarning
from narrowcast.torch.export._live import named_tensors, quantization_config, save_pretrained
from narrowcast.torch.export._load import from_pretrained, load_checkpoint
from narrowcast.torch.export._quantize import quantize_checkpoint

__all__ = [
    "ExportWarning",
    "from_pretrained",
    "load_checkpoint",
    "named_tensors",
    "quantization_config",
    "quantize_checkpoint",
    "save_pretrained",
]
