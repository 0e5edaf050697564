"""Op databases: a list of our OpInfos, or of torch's. `kind` and `edit` import no torch; the rest run in workers."""
