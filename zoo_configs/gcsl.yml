# Online GCSL. It collects its own data in a goal-conditioned environment, and needs no dataset.

default: &small
  policy: MlpPolicy
  n_timesteps: 20000
  gradient_steps: 500

# The total number of environment steps approximately equals the size of the task's random dataset.
sb3_rvs/FourRooms-v0:
  <<: *small
  train_freq: 1025

sb3_rvs/Door-v0:
  <<: *small
  train_freq: 2307

sb3_rvs/Pusher-v0:
  <<: *small
  train_freq: 12564

sb3_rvs/LunarGoal-v0:
  <<: *small
  train_freq: 2307

sb3_rvs/Claw-v0:
  <<: *small
  train_freq: 12564
