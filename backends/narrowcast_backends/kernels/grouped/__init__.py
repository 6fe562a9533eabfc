"""Kernels for `narrowcast_core.ops.grouped`. Each works on a member as the dense one would."""
