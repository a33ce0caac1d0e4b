# Implicit Q-learning.
# Each environment has one entry. To train on another dataset, pass -params "dataset:'id or path'"

# This entry also applies to the sb3_rvs/ control tasks, with a dataset from sb3-rvs collect and sb3-rvs relabel.
default: &small
  policy: MlpPolicy
  n_timesteps: 20000

# Built-in recipes, which need no download.
Pendulum-v1:
  <<: *small
  dataset: sb3_rvs/pendulum-mixed-v0

CartPole-v1:
  <<: *small
  dataset: sb3_rvs/cartpole-mixed-v0

PointMaze_UMaze-v3:
  <<: *small
  dataset: sb3_rvs/pointmaze-umaze-random-v0
  vec_env_wrapper: sb3_rvs.VecSuccess

# Minari's datasets, which are downloaded on first use. These hyperparameters are not tuned.
Hopper-v5: &mujoco
  <<: *small
  dataset: mujoco/hopper/medium-v0
  n_timesteps: 200000

HalfCheetah-v5:
  <<: *mujoco
  dataset: mujoco/halfcheetah/medium-v0

Walker2d-v5:
  <<: *mujoco
  dataset: mujoco/walker2d/medium-v0
