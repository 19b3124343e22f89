"""The compiled loop, and what drives and scores it."""
