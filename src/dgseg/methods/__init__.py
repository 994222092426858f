"""The `Method` protocol, and the built-in domain generalization methods."""
