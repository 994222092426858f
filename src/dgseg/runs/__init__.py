"""Run directories: their files, resuming, members, and migrations of their formats."""
