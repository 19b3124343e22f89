"""Keras models that the agents use by default, for users to build on."""

from tfagents_lite.networks.builders import cnn, mlp

__all__ = ["cnn", "mlp"]
