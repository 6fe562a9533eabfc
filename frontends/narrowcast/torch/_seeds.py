"""Seeds dropout and initial values, so that ranks with other shards draw other numbers.

Ranks are often seeded alike. Each draws one number, which keeps their generators in step, and adds
its place to it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._tracing import is_tracing


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def _drawn(device: torch.device) -> Tensor:
    if device.type != "cuda" or is_tracing():
        return torch.randint(2**62, (), device="cpu")
    # The host would have to wait for a number from the GPU, but it has that generator's state.
    generator = generator_of(device)
    generator.set_offset(generator.get_offset() + 4)
    state = generator.initial_seed(), generator.get_offset()
    return torch.tensor(hash(state) % 2**62, device="cpu")


def draw(device: torch.device, get_tracker: Callable[[], Any] | None, place: int) -> Tensor:
    """A seed, on the CPU. A graph cannot fork a tracker, so there `place` alone sets it apart."""
    if get_tracker is None or is_tracing():
        return _drawn(device) + place
    with get_tracker().fork():
        return _drawn(device) + place


@contextlib.contextmanager
def seeded(device: torch.device, seed: Tensor | None, *names: int) -> Iterator[None]:
    """Inside, the default generator gives numbers that depend only on `seed` and `names`."""
    if seed is None:
        yield
        return
    generator = generator_of(device)
    before = generator.get_state()
    generator.manual_seed(hash((int(seed), *names)) % 2**62)
    try:
        yield
    finally:
        generator.set_state(before)
