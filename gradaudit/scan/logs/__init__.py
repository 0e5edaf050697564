"""Timings as CI systems already print them."""
