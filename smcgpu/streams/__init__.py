"""Filtering data as it arrives, and checkpoints."""
