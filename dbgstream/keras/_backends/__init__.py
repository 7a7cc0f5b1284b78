"""Runs one step of a model on one backend, keeps the state from before it, and replays it."""
