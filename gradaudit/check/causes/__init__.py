"""Explains a failure. A cause is given only when it was measured, and nothing here runs for a check that passes."""
