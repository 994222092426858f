"""Encoders, heads, and the `Segmenter` that combines them."""
