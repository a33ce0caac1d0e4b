"""The ``sb3-rvs`` command."""
