"""Judges a check as a test has written it: what it costs, and which faults it would let through."""
