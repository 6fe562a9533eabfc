"""Which frameworks a command can use, and the device that each would run on."""

import argparse
import importlib
from typing import Any

from narrowcast._extras import installed, require
from narrowcast_backends.dispatch import Device

FRAMEWORKS = {"torch": ("torch",), "jax": ("jax", "flax", "optax")}


def add_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--framework", choices=FRAMEWORKS, help=f"by default, {default}")


def choose(requested: str | None) -> list[str]:
    if requested:
        require(requested, *FRAMEWORKS[requested])
        return [requested]
    found = [name for name, modules in FRAMEWORKS.items() if all(map(installed, modules))]
    if not found:
        raise ModuleNotFoundError(
            "no framework is installed; install narrowcast[torch] or narrowcast[jax]"
        )
    return found


def load(command: str, framework: str) -> Any:
    """A command's half that is written in one framework."""
    return importlib.import_module(f"narrowcast.cli.{command}.with_{framework}")


def device(framework: str) -> Device:
    host = importlib.import_module(f"narrowcast.{framework}._host")
    found: Device = host.describe(host.default_device())
    return found
