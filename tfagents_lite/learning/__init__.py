"""An update and what it moves: optimizers, targets and counters."""
