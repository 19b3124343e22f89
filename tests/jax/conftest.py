import importlib.util

# These need an environment of their own: make test-jax.
collect_ignore_glob = [] if importlib.util.find_spec("gymnax") else ["test_*.py"]
