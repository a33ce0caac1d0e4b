# AutoLearner, which chooses a learner and its settings from the dataset.
# Each environment has one entry. To train on another dataset, pass -params "dataset:'id or path'"

default: &small
  policy: MlpPolicy
  n_timesteps: 20000

# Built-in recipes, which need no download.
CartPole-v1:
  <<: *small
  dataset: sb3_rvs/cartpole-mixed-v0

Pendulum-v1:
  <<: *small
  dataset: sb3_rvs/pendulum-mixed-v0

PointMaze_UMaze-v3:
  <<: *small
  dataset: sb3_rvs/pointmaze-umaze-random-v0
  vec_env_wrapper: sb3_rvs.VecSuccess
