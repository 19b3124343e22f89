"""Where tensor code runs, and how it is traced and compiled."""
