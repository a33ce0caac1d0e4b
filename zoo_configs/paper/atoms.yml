# Atoms of behavior as in the original post: an L2 loss on only the nearest atom, and 2,000 epochs over PushT's 25,650 steps.
# The post does not specify the sizes. The horizons here are Diffusion Policy's.

gym_pusht/PushT-v0:
  policy: MlpPolicy
  n_timesteps: 200000
  dataset: pusht_cchi_v7_replay.zarr
  mixed_precision: false
  distance: l2
  relaxation: 0
  confidence_weight: 1
  merge_copies: false
  horizon: 16
  n_action_steps: 8
  history: 2
