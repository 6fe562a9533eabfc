"""Triton kernels, shared by both vendors. Each op's file also turns the op into a Program."""
