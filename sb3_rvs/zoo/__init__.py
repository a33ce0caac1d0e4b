"""Integration of the algorithms with an unmodified RL Zoo."""
