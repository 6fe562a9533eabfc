"""What the examples' command lines share."""

import argparse
import sys
from typing import NoReturn

from narrowcast import recipe

RECIPES = {
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "row": recipe.Float8RowScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "mxfp4": recipe.MXFP4BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}


def fail(message: object) -> NoReturn:
    sys.exit(f"error: {message}")


def positive(given: str) -> int:
    if not given.isdecimal() or not int(given):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0; got {given!r}")
    return int(given)
