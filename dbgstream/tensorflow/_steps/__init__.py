"""Follows the steps of a job, eager or compiled: the trap's check, vitals and watches."""
