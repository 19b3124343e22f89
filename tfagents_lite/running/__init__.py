"""Playing in envs: `fit`, the loop, evaluation and video."""
