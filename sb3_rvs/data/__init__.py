"""Datasets, their checks, and one reader per format."""
