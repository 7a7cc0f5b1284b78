"""A jitted training step, traced once with marks and compiled with checks and watches."""
