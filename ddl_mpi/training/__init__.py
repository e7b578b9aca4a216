"""The one loop, its observer and its checkpoints."""
