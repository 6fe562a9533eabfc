"""NVIDIA GPUs: cuda-python for discovery and launches, cuBLASLt for products."""
