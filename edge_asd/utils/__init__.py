"""Domain-independent helpers. Importing them loads no numeric library."""
