# Batch-constrained Q-learning, for discrete actions.
# Each environment has one entry. To train on another dataset, pass -params "dataset:'id or path'"

default: &small
  policy: MlpPolicy
  n_timesteps: 20000

# A built-in recipe, which needs no download.
CartPole-v1:
  <<: *small
  dataset: sb3_rvs/cartpole-mixed-v0
