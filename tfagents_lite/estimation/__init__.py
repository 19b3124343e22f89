"""Judging a policy from a log. `estimate.py` has `estimate_return`."""
