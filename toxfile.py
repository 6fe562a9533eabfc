"""Lets tox environments share a folder. Stock tox rebuilds one that another name last used."""

import threading

from tox.plugin import impl
from tox.tox_env.python.virtual_env.runner import VirtualEnvRunner
from tox.tox_env.register import ToxEnvRegister

_installing = threading.Lock()
"""Environments run side by side, but an install writes in their folder and in the source tree."""


class SharedRunner(VirtualEnvRunner):
    """A change of Python or of the dependencies still rebuilds the folder."""

    @staticmethod
    def id() -> str:
        return "shared"

    def _setup_env(self) -> None:
        with self.cache.compare({"name": self.conf.name, "type": type(self).__name__}, "ToxEnv"):
            pass  # Leaving the block records this environment as the folder's owner.
        super()._setup_env()

    def setup(self) -> None:
        with _installing:
            super().setup()


@impl
def tox_register_tox_env(register: ToxEnvRegister) -> None:
    register.add_run_env(SharedRunner)
