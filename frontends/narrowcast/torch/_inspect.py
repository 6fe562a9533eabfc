"""The inspector and the advisor, for PyTorch."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from narrowcast._inspection.advisor import BaseAdvisor
from narrowcast._inspection.inspector import BaseInspector
from narrowcast._inspection.session import Measures, Session
from narrowcast.torch import _context, _watching
from narrowcast.torch._autocast import autocast
from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import default_device
from narrowcast.torch._names import layers_in
from narrowcast_core.plan import Recipe, Setting
from narrowcast_core.rules import Rules

_PRECISE = Rules(None)
"""It goes by name, so that a converted model keeps apart the layers that rules will."""


class _InTorch(Session):
    def _attach(self, model: Module, group: Any) -> None:
        if group is not None:
            as_group(group)
        self._group = group
        for path, layer in layers_in(model):
            if layer._narrowcast_name is None:
                layer._narrowcast_name = path

    @contextlib.contextmanager
    def _watching(self, candidates: tuple[Setting, ...]) -> Iterator[None]:
        precise = autocast(recipe=_PRECISE) if candidates else contextlib.nullcontext()
        with precise, _watching.watching(candidates):
            yield

    def _read(self, arrays: list[Any]) -> list[Sequence[Measures]]:
        flat = [x for each in arrays for x in each]
        for device in {x.device for x in flat if x.is_cuda}:
            torch.cuda.synchronize(device)  # Layers may have run on other streams.
        numbers = iter(torch.cat([x.flatten().to(flat[0].device) for x in flat]).tolist())
        return [
            [[[next(numbers) for _ in range(x.shape[1])] for _ in range(len(x))] for x in each]
            for each in arrays
        ]

    def _ranks(self) -> Any:
        return self._group or _context._world()

    def _is_first_rank(self) -> bool:
        return self._ranks() is None or self._ranks().rank() == 0

    def _gather(self, summary: str) -> list[str]:
        if (group := self._ranks()) is None:
            return [summary]
        device = "cpu" if "gloo" in dist.get_backend(group) else default_device()

        def from_all(x: torch.Tensor) -> list[torch.Tensor]:
            found = [torch.empty_like(x) for _ in range(group.size())]
            dist.all_gather(found, x, group)
            return found

        longest = max(map(int, from_all(torch.tensor([len(summary)], device=device))))
        text = torch.frombuffer(bytearray(summary.ljust(longest), "ascii"), dtype=torch.uint8)
        return [x.cpu().numpy().tobytes().decode() for x in from_all(text.to(device))]


class Inspector(_InTorch, BaseInspector):
    __doc__ = f"""{BaseInspector.__doc__}
    Layers of `model` that have no name get their paths. Every rank of `group`, by default the
    world, must enter the same steps, and gets the same reports.
    """

    def __init__(
        self,
        model: Module,
        *,
        every: int = 1,
        log: str | os.PathLike[str] | None = None,
        writer: Any = None,
        keep: int = 100,
        group: Any = None,
    ) -> None:
        self._attach(model, group)
        super().__init__(every=every, log=log, writer=writer, keep=keep)


class Advisor(_InTorch, BaseAdvisor):
    __doc__ = f"""{BaseAdvisor.__doc__}
    `model` and `group` are as for an `Inspector`.
    """

    def __init__(
        self, model: Module, recipes: Sequence[Recipe], *, emulate: bool = False, group: Any = None
    ) -> None:
        super().__init__(recipes, emulate=emulate)
        self._attach(model, group)
