"""The arithmetic behind the ops, over a Host's arrays. docs/numerics.md states it in words."""
