"""Trains and emits a `model.py`, for the command line."""
