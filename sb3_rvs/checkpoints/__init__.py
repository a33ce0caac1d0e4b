"""The format of saved models, and its migrations."""
