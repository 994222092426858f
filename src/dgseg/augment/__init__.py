"""Image transforms and their presets. All randomness comes from the `rng` argument."""
