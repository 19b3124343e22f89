"""Judging a policy from a log, without running it."""
