"""Rules on entries that break the tolerance. The entrances differ only in their judge."""
