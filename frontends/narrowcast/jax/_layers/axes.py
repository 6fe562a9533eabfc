"""Transformer Engine's logical names for the axes of a transformer's parameters."""

FSDP = "nvte_w_fsdp"
TENSOR = "nvte_w_tp"
JOINED = "nvte_w_joined"
WHOLE = "nvte_w_no_shard"
HEAD = "nvte_head"

NORM = {"scale_axes": (WHOLE,), "ln_bias_axes": (WHOLE,)}
