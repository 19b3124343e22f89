"""`python -m tfagents_lite` is the `tfagents-lite` command."""

from tfagents_lite.cli.main import main

main()
