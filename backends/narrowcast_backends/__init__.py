"""How the core's ops are computed fast. Private; imports neither torch nor jax."""
