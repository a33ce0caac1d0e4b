# Flow matching. To train on your own demonstrations, pass -params "dataset:'path'"

default: &small
  policy: MlpPolicy
  n_timesteps: 20000

# A built-in recipe, which needs no download. Most episodes have low returns, so the policy conditions on a high one.
Pendulum-v1:
  <<: *small
  dataset: sb3_rvs/pendulum-mixed-v0
  conditioning: return
  horizon: 4
