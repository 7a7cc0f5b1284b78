"""The trap: checks each step, fills the record of a failed one, and applies the policy."""
