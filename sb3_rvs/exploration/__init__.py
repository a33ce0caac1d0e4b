"""Data collection in environments, with or without intrinsic rewards."""
