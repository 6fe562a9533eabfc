"""Transformer Engine's `checkpoint`, on PyTorch's, whose replays our layers already recognise."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import checkpoint as stock
from torch.utils._pytree import tree_flatten, tree_unflatten

from narrowcast.torch import _context, _seeds
from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import HOST, default_device
from narrowcast.torch._random import CudaRNGStatesTracker
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch._upload import is_capturing
from narrowcast_core.checks import UnsupportedError

_TENSOR = object()


@contextlib.contextmanager
def _streams_as(tracker: Any, states: Any) -> Iterator[None]:
    now = tracker.get_states()
    tracker.set_states(dict(states))
    try:
        yield
    finally:
        tracker.set_states(now)


def _replayable(function: Callable[..., Any], tracker: Any, contexts: Any) -> Callable[..., Any]:
    """`contexts` are for its first call and for later ones. Our own tracker needs no help."""
    foreign = tracker is not None and not isinstance(tracker, CudaRNGStatesTracker)
    states, calls = dict(tracker.get_states()) if foreign else None, 0

    def run(*arguments: Any) -> Any:
        nonlocal calls
        calls += 1
        again = _streams_as(tracker, states) if foreign and calls > 1 else contextlib.nullcontext()
        with again, contexts[calls > 1]:
            return function(*arguments)

    return run


def _shared_out(x: Any, group: Any) -> Any:
    """Hooks under which each rank saves only its part of `x`, which is the same on all."""
    if not isinstance(x, Tensor) or not dist.is_initialized():
        raise ValueError(
            "distribute_saved_activations=True needs torch.distributed, and a tensor as the "
            "function's first argument"
        )
    group = dist.group.WORLD if group is None else group
    ranks, wire = as_group(group), HOST.collectives
    identity, shape, size = id(x), x.shape, x.numel()

    def pack(saved: Tensor) -> tuple[Tensor, bool]:
        if id(saved) != identity:
            return saved.detach(), False
        flat = torch.nn.functional.pad(saved.detach().flatten(), (0, -size % ranks.size))
        return flat.view(ranks.size, -1)[wire.index(ranks)].clone(), True

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        part, split = packed
        return wire.wait(wire.all_gather(part, ranks))[:size].view(shape) if split else part

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@contextlib.contextmanager
def _drawing_nothing(device: torch.device) -> Iterator[None]:
    generator = _seeds.generator_of(device)
    before = generator.get_state()
    yield
    if not torch.equal(generator.get_state(), before):
        raise UnsupportedError(
            "a checkpoint inside a graphed callable cannot draw random numbers, for dropout or "
            "stochastic rounding: its recomputation would get others. Drop one of the two"
        )


def _device_of(tensors: list[Tensor]) -> torch.device:
    """PyTorch restores the generators of the arguments' devices only."""
    usual = default_device() if torch.cuda.is_initialized() else torch.device("cpu")
    return next((x.device for x in tensors if not x.is_cpu), usual)


def _is_frozen(function: Any) -> bool:
    module = isinstance(function, torch.nn.Module)
    return module and not any(weight.requires_grad for weight in function.parameters())


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    context_fn: Callable[[], tuple[Any, Any]] = stock.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, which saves only its arguments, and runs again in backward.

    That run has the first one's recipe, scales and random numbers. In both modes, tensors may lie
    anywhere among the arguments and the results, and no argument need require a gradient.

    Args:
        distribute_saved_activations: each rank of `tp_group` saves a part of the first argument,
            which must be the same on all of them.
        get_rng_state_tracker: returns a tracker whose streams the function draws from.
        use_reentrant, context_fn, determinism_check, debug: as in `torch.utils.checkpoint`.
    """
    options: dict[str, Any] = {"determinism_check": determinism_check, "debug": debug}
    if is_tracing() and not (distribute_saved_activations or get_rng_state_tracker):
        options |= {} if context_fn is stock.noop_context_fn else {"context_fn": context_fn}
        bound = functools.partial(function, **kwargs)
        return stock.checkpoint(bound, *args, use_reentrant=False, **options)
    if not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled():
        return function(*args, **kwargs)  # No backward pass will come, not even an outer one's.
    return _eagerly(
        function,
        [(args, kwargs)],
        use_reentrant and not _context.is_graphed(),
        functools.partial(_shared_out, group=tp_group) if distribute_saved_activations else None,
        get_rng_state_tracker and get_rng_state_tracker(),
        context_fn,
        options,
    )


@functools.partial(torch.compiler.disable, recursive=False)
def _eagerly(
    function: Callable[..., Any],
    originals: list[Any],
    reentrant: bool,
    sharing: Any,
    tracker: Any,
    context_fn: Any,
    options: dict[str, Any],
) -> Any:
    """The first run takes `originals`, and may change them. Later ones get them as they were."""
    leaves, given = tree_flatten(originals[0])
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    rest = [_TENSOR if isinstance(x, Tensor) else x for x in leaves]
    results: list[Any] = []
    plain = not any(x.requires_grad for x in tensors)
    args, kwargs = originals[0]
    if plain and _is_frozen(function):
        return function(*args, **kwargs)
    # A reentrant checkpoint has a backward pass only if an argument needs one.
    cue = torch.empty(0, device=_device_of(tensors), requires_grad=reentrant and plain)

    def flat(cue: Tensor, *tensors: Tensor) -> tuple[Any, ...]:
        found = iter(tensors)
        filled = [next(found) if x is _TENSOR else x for x in rest]
        positional, named = originals.pop() if originals else tree_unflatten(filled, given)
        outputs, structure = tree_flatten(function(*positional, **named))
        results[:] = [structure]
        return cue.clone(), *outputs

    run = _replayable(flat, tracker, context_fn() if reentrant else stock.noop_context_fn())
    options |= {} if reentrant else {"context_fn": context_fn}
    with contextlib.ExitStack() as around:
        if sharing:
            around.enter_context(sharing(args[0] if args else None))
        if _context.is_graphed() and not is_capturing(cue.device):  # A trial run comes first.
            around.enter_context(_drawing_nothing(cue.device))
        _, *outputs = stock.checkpoint(run, cue, *tensors, use_reentrant=reentrant, **options)
    return tree_unflatten(outputs, results[0])
