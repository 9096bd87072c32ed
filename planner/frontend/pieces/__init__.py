"""Calls in pieces: the Python that cannot be captured runs in the script's process, and its sub-modules on workers."""
