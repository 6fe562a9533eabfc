"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.recipe import NVFP4BlockScaling
from narrowcast_core.recipes import RECIPES

ROOT = Path(__file__).parent.parent
STEADY = RECIPES | {"nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True)}
"""The recipes, with nothing left to chance."""
STATELESS = [name for name in RECIPES if name != "delayed"]

every_recipe = pytest.mark.parametrize("name", RECIPES)


def limits(name):
    """How far an output and a gradient may be from fp32's, on unit normal data: relative L2."""
    return (0.3, 0.3) if "fp4" in name else (0.06, 0.1)


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def plan_here(recipe):
    return nc.capabilities().resolve(recipe, emulate=True)


def python(*arguments, **variables):
    """Runs Python with only the given NARROWCAST_ variables."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("NARROWCAST_")}
    chosen = {f"NARROWCAST_{name.upper()}": value for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=inherited | chosen, capture_output=True, text=True)
