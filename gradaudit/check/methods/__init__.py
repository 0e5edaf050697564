"""The ways to compare the two sides, from a few probes to every entry. `engine` chooses among them."""
