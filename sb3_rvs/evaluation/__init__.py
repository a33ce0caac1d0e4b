"""Off-policy evaluation, and the selection of goals and target returns."""
