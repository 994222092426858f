"""Detecting a dataset's format, pairing its files, and selecting a split."""
