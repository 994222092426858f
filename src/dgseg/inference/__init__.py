"""Batched inference: resizing, tiling, ensembles, trust scores and network folding."""
