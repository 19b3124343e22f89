"""Exports for TF Serving and LiteRT, and a client for them."""
