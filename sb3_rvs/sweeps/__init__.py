"""Hyperparameter sweeps: parsing a study, running it on one machine or a Ray cluster, and reporting the results."""
