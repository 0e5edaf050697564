"""What is audited. Each kind of target is a package that finds, edits and runs its own markers."""
