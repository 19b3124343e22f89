"""The stored form of an agent."""
