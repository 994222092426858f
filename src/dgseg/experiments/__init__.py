"""`compare` and `reproduce`: their plans, the published tables and the result tables."""
