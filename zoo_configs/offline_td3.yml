# TD3 without a policy constraint, for datasets with broad state-action coverage, such as exploration data.
# Each environment has one entry. To train on another dataset, pass -params "dataset:'id or path'"

# This entry also applies to the sb3_rvs/ control tasks, with a dataset from sb3-rvs collect and sb3-rvs relabel.
default: &small
  policy: MlpPolicy
  n_timesteps: 20000

# Built-in recipes, which need no download.
Pendulum-v1:
  <<: *small
  dataset: sb3_rvs/pendulum-mixed-v0

PointMaze_UMaze-v3:
  <<: *small
  dataset: sb3_rvs/pointmaze-umaze-random-v0
  vec_env_wrapper: sb3_rvs.VecSuccess
