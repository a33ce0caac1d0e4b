"""SB3 policies: cloning, action chunks, Q functions and actor-critics."""

# Saved files name these modules' classes, which must be imported to be in the class registry.
from sb3_rvs.policies import muon, peg_insertion, pusht

__all__ = ["muon", "peg_insertion", "pusht"]
