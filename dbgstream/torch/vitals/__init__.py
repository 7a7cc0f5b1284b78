"""Measures a job for its history and for the rules in `_diagnose/symptoms`."""
