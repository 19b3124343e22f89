"""Logged steps: reading them, checking them against a task, and storing them."""
