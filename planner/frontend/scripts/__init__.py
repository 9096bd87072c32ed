"""Loads and trains a `model.py`, for the command line."""
