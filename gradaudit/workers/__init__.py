"""Killable worker processes. Knows how to run a call under limits, not what the call means."""
