"""Chooses among the frameworks' attention kernels.

The choice is a pure function of the call and of where it runs. Each kernel yields its objections,
and the first kernel with none is taken. "chunked", the plain form, has none.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Device
from narrowcast_core.attention.call import UNBOUNDED, Call
from narrowcast_core.attention.fp8 import MAX_SIZE

FP8, FALLBACK = "fp8", "chunked"
Objections: TypeAlias = Iterator[str]


class Site(NamedTuple):
    """Where a call runs, and what the framework says of it."""

    framework: str
    device: Device
    deterministic: bool = False
    """For JAX. PyTorch's kernels read that framework's setting themselves."""
    obstacles: tuple[tuple[str, str], ...] = ()
    """Kernels that the framework cannot offer here, each with the reason."""

    @property
    def gpu(self) -> bool:
        return self.device.kind == "gpu"

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability, such as 90; 0 for other devices."""
        return int(self.device.arch[2:]) if self.device.arch.startswith("sm") else 0


class Choice(NamedTuple):
    """The kernel that an attention call ran on, and why each one that ranks above it did not."""

    kernel: str
    declined: Mapping[str, str]

    def __str__(self) -> str:
        reasons = (f"\n  not {name}: {reason}" for name, reason in self.declined.items())
        return self.kernel + "".join(reasons)


def _lacks(call: Call, *features: str) -> Objections:
    asked = {
        "mask": call.masked,
        "bias": call.bias_array,
        "ALiBi": call.bias == "alibi",
        "sinks": call.sinks,
        "dropout": call.dropout > 0,
        "return_max_logit": call.max_logit,
        "blocks to merge": call.partial,
    }
    yield from (f"it takes no {feature}" for feature in features if asked[feature])


def _recent_gpu(site: Site) -> Objections:
    if not site.gpu:
        yield "it needs a GPU"
    if 0 < site.sm < 80:
        yield f"it needs sm80 or later, not {site.device.arch}"


def _tensor_cores(call: Call, site: Site) -> Objections:
    yield from _recent_gpu(site)
    if call.dtype == "float32":
        yield "it needs float16 or bfloat16, not float32"


def _flash(call: Call, site: Site) -> Objections:
    """The limits of the FlashAttention that PyTorch ships."""
    yield from _tensor_cores(call, site)
    # The backward pass of wider heads needs more shared memory than these chips have.
    limit = 192 if site.sm in (86, 87, 89, 120, 121) else 256
    if (size := max(call.key_size, call.value_size)) > limit:
        yield f"its heads are at most {limit} wide on {site.device.arch}, not {size}"


def _needs_dense_mask(call: Call) -> Objections:
    """What SDPA cannot say with `is_causal` alone."""
    if call.sequences != "whole":
        yield f"{call.sequences} sequences would need a dense mask"
    if call.banded and not call.causal:
        yield "a window would need a dense mask"
    if call.banded and call.bottom_right and not call.square:
        yield "alignment at the bottom right would need a dense mask"


def _sdpa(call: Call, site: Site) -> Objections:
    """PyTorch's SDPA on the operands as they are, where it will not form the logits."""
    yield from _lacks(call, "blocks to merge", "mask", "bias", "ALiBi", "sinks", "return_max_logit")
    yield from _needs_dense_mask(call)
    # Of its fused kernels, the memory-efficient one takes these, and FlashAttention the rest.
    efficient = call.heads == call.groups and not (call.key_size % 8 or call.value_size % 8)
    if site.gpu and not efficient:
        yield from (f"with grouped or odd heads {reason}" for reason in _flash(call, site))
        if call.key_size != call.value_size:
            yield "with grouped or odd heads it needs keys and values of one size"
        if call.causal and not call.square:
            yield "with grouped or odd heads its causal mask needs as many keys as queries"


def _varlen(call: Call, site: Site) -> Objections:
    yield from _flash(call, site)
    yield from _lacks(call, "mask", "bias", "ALiBi", "return_max_logit")
    if call.banded and not call.bottom_right and not call.square:
        yield (
            "it aligns at the bottom right, and queries and keys may differ in number; "
            "if they do not, give both the same mask or cu_seqlens tensor"
        )
    if not site.sm and ((call.sinks and not call.partial) or call.sequences == "cached"):
        yield "on ROCm it takes no sinks and no KV cache"


def _sdpa_expanded(call: Call, site: Site) -> Objections:
    """SDPA with a key head for each query head, and a dense mask if the call came with one."""
    yield from _lacks(call, "blocks to merge", "ALiBi", "sinks", "return_max_logit")
    if not call.masked and not call.bias_array:
        yield from _needs_dense_mask(call)


def _flex(call: Call, site: Site) -> Objections:
    yield from _recent_gpu(site)
    yield from _lacks(call, "blocks to merge")
    yield from _lacks(call, "bias", "dropout")  # It sums a bias's gradient in no fixed order.
    if (size := max(call.key_size, call.value_size)) > 256:
        yield f"its tiles hold heads at most 256 wide, not {size}"


def _cudnn(call: Call, site: Site) -> Objections:
    """As `jax.nn.dot_product_attention` offers it."""
    if not site.sm:
        yield "it needs an NVIDIA GPU"
    yield from _tensor_cores(call, site)
    # JAX compiles the seed of its dropout into the program, so each step would drop the same.
    yield from _lacks(call, "ALiBi", "sinks", "dropout", "return_max_logit")
    limit = 256 if site.sm == 90 else 128
    if (size := max(call.key_size, call.value_size)) > limit:
        yield f"its heads are at most {limit} wide on {site.device.arch}, not {size}"
    if site.deterministic:
        yield "its backward pass sums in no fixed order"
    if call.masked or call.bias_array:
        return  # All else can join that array.
    if call.sequences not in ("whole", "padded"):
        yield f"it takes no {call.sequences} sequences"
    if call.banded and call.right != 0:
        yield "its windows are causal"
    if not call.square and call.banded and (call.bottom_right or call.left != UNBOUNDED):
        yield "its windows and bottom-right masks need as many keys as queries"


def _fp8(call: Call, site: Site) -> Objections:
    """Our own kernel, which only a recipe asks for."""
    yield from _lacks(call, "dropout")
    if call.partial:
        yield "it takes no keys from other devices"
    yield from _lacks(call, "mask", "bias", "ALiBi", "sinks", "return_max_logit")
    if call.sequences != "whole":
        yield f"it takes no {call.sequences} sequences"
    if (size := max(call.key_size, call.value_size)) > MAX_SIZE:
        yield f"its heads are at most {MAX_SIZE} wide, not {size}"
    if call.scale <= 0:
        yield "it needs a scale above 0"
    if site.gpu:
        yield from _tensor_cores(call, site)


KERNELS: Mapping[str, Mapping[str, Callable[[Call, Site], Objections]]] = {
    "torch": {"sdpa": _sdpa, "varlen": _varlen, "sdpa_expanded": _sdpa_expanded, "flex": _flex},
    "jax": {"cudnn": _cudnn},
}
"""By framework, best first."""


@functools.lru_cache(maxsize=1024)
def choose(call: Call, site: Site, plain: bool = False) -> Choice:
    """With `plain`, the user has asked for the reference."""
    declined, kernel = {}, FALLBACK
    kernels = ({FP8: _fp8} if call.fp8 else {}) | dict(KERNELS[site.framework])
    for name, objections in kernels.items():
        if plain and name != FP8:  # Its ops have a reference of their own.
            declined[name] = "NARROWCAST_BACKEND=reference"
        elif call.empty:
            declined[name] = "there are no queries or no keys"
        elif reason := next(objections(call, site), None) or dict(site.obstacles).get(name):
            declined[name] = reason
        else:
            kernel = name
            break
    return Choice(kernel, MappingProxyType(declined))


_last: Choice | None = None


def _chosen(call: Call, site: Site, what: str) -> Choice:
    """Under the current dispatcher, with a warning of any surprise."""
    dispatcher = dispatch.current()
    plain = site.gpu and dispatcher.requested == "reference"
    choice = choose(call, site, plain)
    if FP8 in choice.declined and not call.empty:
        message = f"Attention runs in high precision, despite fp8_dpa: {choice.declined[FP8]}"
        warnings.warn(message, dispatch.FallbackWarning, stacklevel=1)
    # In float32 the fused kernels are the exception, so the fallback is no surprise.
    surprising = site.gpu and not plain and not call.empty and call.dtype != "float32"
    if choice.kernel == FALLBACK and surprising:
        dispatcher.warn(what, "; ".join(f"{k}: {why}" for k, why in choice.declined.items()))
    return choice


def route(call: Call, site: Site) -> str:
    """Chooses, and keeps the choice for the user to see."""
    global _last
    _last = choice = _chosen(call, site, "Attention")
    return choice.kernel


def route_backward(call: Call, site: Site) -> str:
    """The kernel for the gradients of a call that ran on "fp8"."""
    return _chosen(call._replace(fp8=""), site, "FP8 attention's backward pass").kernel


def last_choice() -> Choice | None:
    """The kernel of the latest attention call, and why not the others; None before the first.

    Compiled code chooses as it is traced, so it is the latest call that ran eagerly or was traced.
    """
    return _last
