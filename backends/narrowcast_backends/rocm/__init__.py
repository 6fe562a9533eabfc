"""AMD GPUs: hip-python for discovery and launches, the framework's hipBLASLt for products."""
