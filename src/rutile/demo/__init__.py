"""`rutile demo`."""
