"""ROCm's products are the framework's, which calls hipBLASLt, and else the Triton product."""

from narrowcast_backends import portable
from narrowcast_backends.backend import Backend
from narrowcast_backends.runtime import Route
from narrowcast_core.host import Specs
from narrowcast_core.ops.matmul import Matmul


class Rocm(Backend):
    name = "rocm"

    def blas(self, op: Matmul, specs: Specs, device: int) -> Route:
        return portable.route(op, specs, self.runtime.target(device))


BACKEND = Rocm
