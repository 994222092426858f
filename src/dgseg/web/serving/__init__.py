"""The inference server of `dgseg serve`."""
