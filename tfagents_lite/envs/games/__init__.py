"""Envs of several agents: whose turn it is, and who plays it."""
