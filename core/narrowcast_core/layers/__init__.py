"""Forward and backward of each layer, as pure functions of ops."""
