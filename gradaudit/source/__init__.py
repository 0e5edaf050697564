"""Parses source, edits it and writes patches; reads markers' reasons. Never runs the code that it reads."""
