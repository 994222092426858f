"""Decoders for label file formats."""
