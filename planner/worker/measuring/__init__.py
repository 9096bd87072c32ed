"""Measures the time and the memory of layers and of steps."""
