"""Faults that make no NaN: rules over the numbers that an adapter measures, and their wording."""
