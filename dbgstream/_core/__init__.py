"""Events, dtypes, rules and statistics. Nothing here does I/O."""
