"""The public functions, one module per command. They validate arguments and call the lower packages."""
