"""From a raw observation to an env's action, and the noise that explores."""
