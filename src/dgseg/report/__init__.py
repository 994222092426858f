"""The HTML report, the model card and their charts."""
