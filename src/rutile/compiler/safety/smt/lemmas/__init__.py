"""True statements that a precise query adds. Each function adds one kind, for the terms that the query has so far."""
