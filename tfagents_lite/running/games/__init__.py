"""Training and scoring in envs of several agents."""
