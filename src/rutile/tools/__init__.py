"""Runs programs under profilers, debuggers and sanitizers."""
