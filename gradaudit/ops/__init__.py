"""Declaring ops, checking one, and turning a list of them into tests."""
