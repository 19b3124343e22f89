"""Collecting on Ray workers. Only a run with `workers` imports this."""
