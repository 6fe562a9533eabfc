"""FP8 attention: the forward pass, what it saves, and the operands that backward gets from that."""

import functools

from narrowcast_core.attention.blocks import Partial
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.capabilities import Capabilities
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.ops.attention import Attend, DequantizeHeads, QuantizeHeads, head_cast
from narrowcast_core.plan import Plan, Product, Setting
from narrowcast_core.rules import Rules, needs_name

MAX_SIZE = 128
"""Of a head. The kernel holds two tiles of output in registers."""

_PRODUCTS = Plan(Product(Cast("e4m3"), Cast("e4m3")), None, None)


def setting_for(setting: Setting | None, name: str | None) -> Setting | None:
    """That of an attention layer of this name, or None if it does not ask for FP8."""
    if setting and isinstance(setting.by_name, Rules):
        if not any(plan.fp8_dpa for plan in setting.by_name._plans):
            return None
        if name is None and needs_name(setting):
            raise ValueError(
                "rules go by name, and with fp8_dpa so does attention, but this call has none; "
                "use name_layers(model), or put the call in an autocast without rules"
            )
        setting = setting.for_layer(name or "")
    return setting if setting and setting.plan.fp8_dpa else None


def request(setting: Setting, here: Capabilities) -> tuple[str, bool]:
    """A Call's `fp8` and `fp8_output`. Products that would be emulated need `emulate`."""
    plan = here.admit(Setting(_PRODUCTS, f"{setting.label}'s fp8_dpa", setting.emulate))
    return next(plan.casts()).format, setting.plan.fp8_mha


@functools.lru_cache(maxsize=256)
def _ops(call: Call, sequence_first: bool) -> tuple[QuantizeHeads, QuantizeHeads, Attend]:
    cast, band = head_cast(call.fp8), (call.left, call.right, call.bottom_right and call.banded)
    return (
        QuantizeHeads(cast, False, sequence_first),
        QuantizeHeads(cast, True, sequence_first),
        Attend(cast, call.dtype, call.scale, *band, sequence_first),
    )


def forward(
    host: Host, call: Call, operands: Arrays, saving: bool, sequence_first: bool = False
) -> tuple[Array, Arrays]:
    """The output, and if `saving`, what `restore` takes."""
    (rows, columns, attend), (q, k, v) = _ops(call, sequence_first), operands
    codes = *host.run(rows, q), *host.run(rows, k), *host.run(columns, v)
    out, lse = host.run(attend, *codes)
    if not saving:
        return out, ()
    return out, (*codes, lse, *(host.run(rows, out) if call.fp8_output else (out,)))


def restore(
    host: Host, call: Call, saved: Arrays, sequence_first: bool = False
) -> tuple[Operands, Partial]:
    """What the forward pass saw and gave, in high precision, with the batch first."""

    def values(at: int, size: int, transposed: bool = False) -> Array:
        op = DequantizeHeads(head_cast(call.fp8), call.dtype, transposed)
        return host.run(op, *saved[at : at + 2])[0][..., :size]

    q, k = values(0, call.key_size), values(2, call.key_size)
    v = values(4, call.value_size, True)[:, : k.shape[1]]
    if call.fp8_output:
        out = values(7, call.value_size)
    else:
        out = host.xp.swapaxes(saved[7], 0, 1) if sequence_first else saved[7]
    return Operands(q, k, v), Partial(out, host.xp.swapaxes(saved[6], 1, 2))
