"""Random streams that differ between ranks, beside the default one, which they share."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _checkpoints, _seeds
from narrowcast.torch._host import default_device
from narrowcast_core.checks import check_integer

DEFAULT_NAME = "model-parallel-rng"


class _Notes:
    """What a checkpoint remembers of a tracker: each stream as its first pass found it."""

    def __init__(self) -> None:
        self.first: dict[str, Tensor] = {}
        self._replay: tuple[int, dict[str, Tensor]] = -1, {}

    def replay(self) -> dict[str, Tensor]:
        """The streams of this backward pass's replay, which leaves the tracker's own alone."""
        task = torch._C._current_graph_task_id()
        if self._replay[0] != task:
            self._replay = task, dict(self.first)
        return self._replay[1]


class CudaRNGStatesTracker:
    """Named states of the random generator: the GPU's if there is one, and otherwise the CPU's.

    A checkpoint's recomputation draws what its first pass drew, and advances no stream.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets every stream."""
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()
        self._inside: str | None = None

    def get_states(self) -> dict[str, Tensor]:
        """By name, to be saved with a checkpoint. Later draws do not change them."""
        return dict(self.states_)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        """Replaces the streams by those that `get_states` gave."""
        if not isinstance(states, Mapping) or not all(map(torch.is_tensor, states.values())):
            raise TypeError(f"states must be what get_states() returns; got {states!r}")
        self.states_ = {name: state.cpu() for name, state in states.items()}

    def add(self, name: str, seed: int) -> None:
        """A new stream. Give each tensor-parallel rank a seed of its own."""
        seed = check_integer("seed", seed, -(2**63), 2**64 - 1)
        if name in self.states_ or seed in self.seeds_:
            taken = f"the name {name!r}" if name in self.states_ else f"the seed {seed}"
            raise ValueError(f"{taken} is already in use; choose another, or call reset() first")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(default_device()).manual_seed(seed).get_state()

    def fork(self, name: str = DEFAULT_NAME) -> AbstractContextManager[None]:
        """Draws inside this context come from that stream, and leave the default one as it was."""
        if name not in self.states_:
            raise ValueError(f"there is no random stream {name!r}; call add({name!r}, seed) first")
        return _Fork(self, name)

    def _streams(self, name: str) -> dict[str, Tensor]:
        """Those that are in force, of which the checkpoints around this call take note."""
        replayed = getattr(_checkpoints.replayed(), "narrowcast_streams", {}).get(self)
        streams = replayed.replay() if replayed and name in replayed.first else self.states_
        for owner in *_checkpoints.hooked(), *_checkpoints.functions():
            notes = vars(owner).setdefault("narrowcast_streams", {})
            notes.setdefault(self, _Notes()).first.setdefault(name, streams[name])
        return streams


class _Fork:
    """A compiler cannot see the generator change, so it must not trace the way in or out."""

    def __init__(self, tracker: CudaRNGStatesTracker, name: str) -> None:
        self._tracker, self._name = tracker, name

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        tracker, self._generator = self._tracker, _seeds.generator_of(default_device())
        self._outer = tracker._inside
        if self._outer != self._name:  # Else it goes on, and does not draw the same numbers again.
            self._streams, self._before = tracker._streams(self._name), self._generator.get_state()
            self._generator.set_state(self._streams[self._name])
            tracker._inside = self._name

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *_: object) -> None:
        if self._outer != self._name:
            self._streams[self._name] = self._generator.get_state()
            self._generator.set_state(self._before)
            self._tracker._inside = self._outer


@torch.library.custom_op(
    "narrowcast::seeded_dropout",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),  # The host reads the seed.
)
def _seeded_dropout(x: Tensor, rate: float, seed: Tensor) -> tuple[Tensor, Tensor]:
    with _seeds.seeded(x.device, seed):
        return torch.native_dropout(x.contiguous(), rate, True)


@_seeded_dropout.register_fake
def _fake_dropout(x: Tensor, rate: float, seed: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool)


def _keep_mask(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.scale = 0.0 if inputs[1] == 1 else 1 / (1 - inputs[1])
    ctx.save_for_backward(output[1])


def _dropout_gradient(ctx: Any, g: Tensor, _: Any) -> tuple[Tensor, None, None]:
    return torch.ops.aten.native_dropout_backward(g, *ctx.saved_tensors, ctx.scale), None, None


_seeded_dropout.register_autograd(_dropout_gradient, setup_context=_keep_mask)


def dropout_of_rank(x: Tensor, rate: float, rank: int) -> Tensor:
    """With a mask of this rank's own, even if the ranks were seeded alike."""
    if x.is_meta:
        return x
    return _seeded_dropout(x, rate, _seeds.draw(x.device, None, rank))[0]  # type: ignore[no-any-return]
