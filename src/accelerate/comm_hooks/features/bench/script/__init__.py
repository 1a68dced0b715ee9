"""Compares hooks on the user's own script, which it starts once for each and stops after a few steps."""
