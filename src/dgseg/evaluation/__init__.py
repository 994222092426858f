"""Confusion matrices, scoring and result records."""
