"""State dicts and checkpoint files. docs/checkpoints.md specifies what is stored."""
