"""Gymnasium spaces to and from arrays. Nothing here imports TensorFlow."""
