"""The HTTP layer: the server and page of `dgseg label`, and the live preview of `dgseg predict --show`."""
