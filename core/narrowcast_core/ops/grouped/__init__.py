"""Ops on rows that are sorted into groups, each with a weight of its own.

Each group's rows are cut into *slabs* of `SLAB`, of which its last is padded with zeros. A slab is
quantized as a matrix of its own, so no block spans two groups, and every shape is static. Codes
come as a *stack*, whose members are the slabs, or the groups' weights.
"""
