"""The word in which an input tensor takes requests from a launch that overlaps others. Its low half counts bytes."""

SIGNALS_AFTER_WAIT = 1 << 63
"""Lets the next launch start once this one has waited."""
IS_READY = 1 << 62
"""Says that no launch that may still be running writes this input."""
SIGNALS_AT_START = 1 << 61
"""Lets the next launch start once this one's last blocks have started."""
LAST_BLOCKS = 1024
"""How many those are. Earlier blocks end before the signal matters, and it would only slow them."""
