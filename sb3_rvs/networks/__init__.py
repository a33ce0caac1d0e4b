"""Neural network modules without SB3 logic."""
