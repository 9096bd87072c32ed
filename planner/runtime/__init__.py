"""Writes and runs emitted folders. They import `emitted` under this name."""
