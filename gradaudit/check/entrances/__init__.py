"""The public functions: from a user's call to first-order checks."""
