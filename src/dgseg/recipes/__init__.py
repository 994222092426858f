"""Recipes: compositions of the settings that each package declares. Nothing here imports torch."""
