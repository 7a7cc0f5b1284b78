"""Sends the tensors whose gates are open, and applies edits."""
