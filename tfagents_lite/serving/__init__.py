"""Exports for TF Serving, ONNX Runtime and LiteRT, and a client for them."""
