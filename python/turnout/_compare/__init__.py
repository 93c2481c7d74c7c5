"""How two checkpoints predict the same text."""
