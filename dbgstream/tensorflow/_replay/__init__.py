"""Runs a step again, op by op, and leaves no trace of that in the job."""
