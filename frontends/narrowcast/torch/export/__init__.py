"""Quantized checkpoints for inference engines: writing them, loading them, and live refits."""

from narrowcast.torch.export._quantize import ExportWarning, quantize_checkpoint

__all__ = ["ExportWarning", "quantize_checkpoint"]
