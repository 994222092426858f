"""ReVT's weight averaging."""
