"""Choosing the frames to label, and writing them with pre-labels for a labelling tool."""
