"""Inside `shard_map`: rows go to the devices that hold their experts, and come back.

Shapes are static, so a device has room for the most rows that it could be sent. An expert's rows
arrive in the order of their senders, which is their order on one device.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax import _partition, _routing
from narrowcast.jax._host import JaxHost
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.routing import spread_codes
from narrowcast_core.ops.dequantize import Dequantize
from narrowcast_core.ops.quantize import Quantize


class Link(NamedTuple):
    """The mesh axis; and the most rows that a device sends, receives, and sends to one other."""

    name: str
    sent: int
    room: int
    most: int

    @staticmethod
    def of(name: str, tokens: int, choices: int, experts_each: int) -> "Link":
        most = tokens * min(choices, experts_each)
        return Link(name, tokens * choices, most * lax.axis_size(name), most)

    def reversed(self) -> "Link":
        return self._replace(sent=self.room, room=self.sent)


class Runs(NamedTuple):
    """One end of an exchange. Each is `[devices, a device's experts]`, by the other end's device.

    A run has so many rows. It starts at `here` on this device, and at `there` on the other.
    """

    sizes: Array
    here: Array
    there: Array


def runs(counts: Array, name: str) -> tuple[Runs, Runs]:
    """From this device's rows for each expert: the runs that it sends, and that it receives."""
    devices, me = lax.axis_size(name), lax.axis_index(name)
    table = lax.all_gather(counts, name)
    at_sender = jnp.cumsum(table, 1) - table
    table, at_sender = (x.reshape(devices, devices, -1) for x in (table, at_sender))
    totals = table.sum(0)
    at_receiver = (jnp.cumsum(totals, 1) - totals)[None] + jnp.cumsum(table, 0) - table
    sent = Runs(*(x[me].astype(jnp.int32) for x in (table, at_sender, at_receiver)))
    return sent, Runs(*(x[:, me].astype(jnp.int32) for x in (table, at_receiver, at_sender)))


def _rows_of(starts: Array, sizes: Array, most: int, absent: int) -> Array:
    """`[devices, most]`: the rows of each device's runs, one run after another."""
    ends, place = jnp.cumsum(sizes, 1), jnp.arange(most)[None]
    run = jnp.minimum((ends[:, None] <= place[..., None]).sum(2), sizes.shape[1] - 1)
    rows = jnp.take_along_axis(starts - (ends - sizes), run, 1) + place
    return jnp.where(place < ends[:, -1:], rows, absent)


def _padded(link: Link, x: Array, out: Array, *runs: Array) -> Array:
    """What `lax.ragged_all_to_all` does, which XLA lacks for CPUs."""
    starts, sizes, targets, arriving = runs
    swap = functools.partial(lax.all_to_all, axis_name=link.name, split_axis=0, concat_axis=0)
    moved = swap(x.at[_rows_of(starts, sizes, link.most, 0)].get(mode="clip"))
    return out.at[_rows_of(swap(targets), arriving, link.most, len(out))].set(moved, mode="drop")


def _ragged(link: Link, x: Array, out: Array, *runs: Array) -> Array:
    # Its own rule for `vmap` needs every operand to be mapped.
    move = jax.custom_batching.sequential_vmap(
        functools.partial(lax.ragged_all_to_all, axis_name=link.name)
    )
    return move(x, out, *(each.reshape(-1) for each in runs))


def _move(link: Link, x: Array, sent: Runs, received: Runs) -> Array:
    """Of a matrix. Rows that nothing arrives in are zeros."""
    out = jnp.zeros((link.room, x.shape[1]), x.dtype)
    x, out, *rest = _partition.alike((x, out, sent.here, sent.sizes, sent.there, received.sizes))
    if not x.size:
        return out
    padded, ragged = functools.partial(_padded, link), functools.partial(_ragged, link)
    return lax.platform_dependent(x, out, *rest, cpu=padded, default=ragged)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def send_back(link: Link, rows: Array, sent: Runs, received: Runs) -> Array:
    """Rows that are in the experts' order, where `send` took them from."""
    return _move(link.reversed(), rows, received, sent)


send_back.defvjp(
    lambda link, rows, *ends: (send_back(link, rows, *ends), ends),
    lambda link, ends, g: (_move(link, g, *ends), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def send(link: Link, cast: Cast | None, host: JaxHost, x: Array, probs: Array, *way: Any) -> Arrays:
    """The copies of the tokens that this device's experts are to take, and their probabilities.

    `way` is the slots, and both `Runs`. With a `cast`, the tokens travel as codes, but not their
    gradients. `x` and `probs` must vary along every mesh axis that those do.
    """
    slots, *ends = way
    if cast is None:
        rows, probs = _routing.spread(x, slots, link.sent, probs)
        rows = _move(link, rows, *ends)
    else:
        stored = host.run(Quantize(cast, None), x, None, None, None, None)[:3]
        room = _routing.room(link.sent)
        (codes, scales, _), probs = spread_codes(host, cast, stored, slots, room, probs)
        moved = _move(link, host.bitcast(codes, "uint8"), *ends)  # XLA may widen FP8.
        turned = jnp.transpose if cast.scales_transposed else jnp.asarray
        stored = host.bitcast(moved, codes.dtype.name), turned(_move(link, turned(scales), *ends))
        rows = host.run(Dequantize(cast, x.dtype.name), *stored, None)[0][:, : x.shape[1]]
    return rows, _move(link, probs[:, None], *ends)[:, 0]


def _send_backward(link: Link, cast: Cast | None, host: JaxHost, way: Any, g: Arrays) -> Arrays:
    slots, *ends = way
    rows, probs = (send_back(link, each, *ends) for each in (g[0], g[1][:, None]))
    return *_routing.collect(rows, slots, values=probs[:, 0]), None, None, None


send.defvjp(lambda *given: (send(*given), given[5:]), _send_backward)
