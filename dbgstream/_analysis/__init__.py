"""`why`, `diff` and the inspection of one value, as functions of events."""
