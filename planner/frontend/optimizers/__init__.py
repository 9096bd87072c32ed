"""Adopts the script's optimizers, and takes their steps."""
