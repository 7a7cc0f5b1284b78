"""The ways to reach a listener or a directory, one for each protocol."""
