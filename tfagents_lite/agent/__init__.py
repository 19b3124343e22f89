"""`Agent`: its parts, its settings' changes, and its state."""
