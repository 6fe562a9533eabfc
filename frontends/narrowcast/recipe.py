"""Recipes: how a linear layer's operands are quantized. They serve both frameworks."""

from narrowcast_core.custom import CustomRecipe, QuantizerRole
from narrowcast_core.numerics.delayed import History
from narrowcast_core.plan import Plan, Product, Recipe
from narrowcast_core.recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowScaling,
    Format,
    MMParams,
    MXFP4BlockScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)
from narrowcast_core.rules import Rule, Rules

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Format",
    "History",
    "MMParams",
    "MXFP4BlockScaling",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Plan",
    "Product",
    "QuantizerRole",
    "Recipe",
    "Rule",
    "Rules",
]
