"""Labelled and unlabelled datasets: classes, discovery, validation, statistics and sampling."""
