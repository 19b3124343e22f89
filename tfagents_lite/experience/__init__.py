"""Storage and sampling of transitions, inside the compiled loop."""
