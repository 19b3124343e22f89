"""Comparing agents over many seeds."""
