"""The population loop, and the algorithms written on it."""
