"""The inspector and the advisor, for JAX."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from narrowcast._inspection.advisor import BaseAdvisor
from narrowcast._inspection.inspector import BaseInspector
from narrowcast._inspection.session import Measures, Session
from narrowcast.jax import _watching
from narrowcast.jax._autocast import autocast
from narrowcast_core.plan import Setting
from narrowcast_core.rules import HIGH_PRECISION


class _InJax(Session):
    @contextlib.contextmanager
    def _watching(self, candidates: tuple[Setting, ...]) -> Iterator[None]:
        if isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):
            raise RuntimeError(
                f"enter the {type(self).__name__} around the call of a jitted step, not inside it"
            )
        precise = autocast(True, HIGH_PRECISION) if candidates else contextlib.nullcontext()
        try:
            with precise, _watching.candidates(candidates):
                yield
        finally:
            jax.effects_barrier()

    def _read(self, arrays: list[Any]) -> list[Sequence[Measures]]:
        return [[np.asarray(x).tolist() for x in each] for each in arrays]

    def _is_first_rank(self) -> bool:
        return bool(jax.process_index() == 0)

    def _gather(self, summary: str) -> list[str]:
        if jax.process_count() == 1:
            return [summary]
        longest = multihost_utils.process_allgather(np.int32(len(summary))).max()
        text = np.frombuffer(summary.ljust(longest).encode(), np.uint8)
        return [x.tobytes().decode() for x in multihost_utils.process_allgather(text)]


class Inspector(_InJax, BaseInspector):
    __doc__ = f"""{BaseInspector.__doc__}
    Enter it outside `jit`, which traces the step once more. Every process must enter the same
    steps, and gets the same reports.
    """


class Advisor(_InJax, BaseAdvisor):
    __doc__ = BaseAdvisor.__doc__
