"""Allocating large arrays, and writing episodes to disk."""
