"""Tells which hand-written backwards no gradient check reaches, and checks them on the calls that tests make."""
