"""Stepping environments, and recording their steps as datasets."""
