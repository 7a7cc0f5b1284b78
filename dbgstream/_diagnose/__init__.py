"""What went wrong, from the record of a step or from events. No framework, and no I/O."""
