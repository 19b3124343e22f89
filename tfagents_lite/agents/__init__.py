"""`Agent`, the three kinds of learner, and one file per algorithm."""
