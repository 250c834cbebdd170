"""Batch runs: a config and a data file in, a folder of results out."""
