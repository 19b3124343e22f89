"""The `tfagents-lite` command: arguments in, library calls out."""
