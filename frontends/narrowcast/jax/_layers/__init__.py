"""Each Flax layer, defined once. `flax` and `nnx` give these definitions their variables."""
