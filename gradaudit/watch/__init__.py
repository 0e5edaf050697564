"""Watches a running suite: the calls of its hand-written backwards, and which of those a gradient check reaches."""
