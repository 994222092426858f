"""Decoding images, videos and streams with their metadata, and listing input files."""
