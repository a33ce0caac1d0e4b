# Return-conditioned RvS (RvS-R).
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

# Minari's datasets, which are downloaded on first use. These hyperparameters are not tuned.
PointMaze_Open-v3: &maze
  <<: *small
  dataset: D4RL/pointmaze/open-v2
  n_timesteps: 100000
  batch_size: 1024
  policy_kwargs: dict(net_arch=[1024, 1024])
  env_wrapper: sb3_rvs.envs.mazes.EvaluationCells
  vec_env_wrapper: sb3_rvs.VecSuccess

PointMaze_Medium-v3: &pointmaze_medium
  <<: *maze
  dataset: D4RL/pointmaze/medium-v2

PointMaze_Large-v3: &pointmaze_large
  <<: *maze
  dataset: D4RL/pointmaze/large-v2

PointMaze_OpenDense-v3: &pointmaze_opendense
  <<: *maze
  dataset: D4RL/pointmaze/open-dense-v2

PointMaze_UMazeDense-v3: &pointmaze_umazedense
  <<: *maze
  dataset: D4RL/pointmaze/umaze-dense-v2

PointMaze_MediumDense-v3: &pointmaze_mediumdense
  <<: *maze
  dataset: D4RL/pointmaze/medium-dense-v2

PointMaze_LargeDense-v3: &pointmaze_largedense
  <<: *maze
  dataset: D4RL/pointmaze/large-dense-v2

AntMaze_UMaze-v4: &antmaze_umaze
  <<: *maze
  dataset: D4RL/antmaze/umaze-v1  # also umaze-diverse-v1

AntMaze_Medium-v4: &antmaze_medium
  <<: *maze
  dataset: D4RL/antmaze/medium-play-v1

AntMaze_Medium_Diverse_GR-v4:
  <<: *maze
  dataset: D4RL/antmaze/medium-diverse-v1

AntMaze_Large-v4: &antmaze_large
  <<: *maze
  dataset: D4RL/antmaze/large-play-v1

AntMaze_Large_Diverse_GR-v4:
  <<: *maze
  dataset: D4RL/antmaze/large-diverse-v1

# These ids already include the EvaluationCells wrapper.
sb3_rvs/PointMazeOpenEval-v0: *maze
sb3_rvs/PointMazeMediumEval-v0: *pointmaze_medium
sb3_rvs/PointMazeLargeEval-v0: *pointmaze_large
sb3_rvs/PointMazeOpenDenseEval-v0: *pointmaze_opendense
sb3_rvs/PointMazeUMazeDenseEval-v0: *pointmaze_umazedense
sb3_rvs/PointMazeMediumDenseEval-v0: *pointmaze_mediumdense
sb3_rvs/PointMazeLargeDenseEval-v0: *pointmaze_largedense
sb3_rvs/AntMazeUMazeEval-v0: *antmaze_umaze
sb3_rvs/AntMazeMediumEval-v0: *antmaze_medium
sb3_rvs/AntMazeLargeEval-v0: *antmaze_large
sb3_rvs/PointMazeUMazeEval-v0:
  <<: *maze
  dataset: D4RL/pointmaze/umaze-v2

sb3_rvs/KitchenComplete-v0: &kitchen
  <<: *small
  dataset: D4RL/kitchen/complete-v2
  n_timesteps: 100000
  policy_kwargs: dict(net_arch=[1024, 1024], dropout=0.1)

sb3_rvs/KitchenPartial-v0:
  <<: *kitchen
  dataset: D4RL/kitchen/partial-v2

sb3_rvs/KitchenMixed-v0:
  <<: *kitchen
  dataset: D4RL/kitchen/mixed-v2

AdroitHandDoor-v1: &adroit
  <<: *small
  dataset: D4RL/door/human-v2  # also cloned-v2 and expert-v2, for all four Adroit tasks
  policy_kwargs: dict(net_arch=[512, 512], dropout=0.1)
  vec_env_wrapper: sb3_rvs.VecSuccess

AdroitHandHammer-v1:
  <<: *adroit
  dataset: D4RL/hammer/human-v2

AdroitHandPen-v1:
  <<: *adroit
  dataset: D4RL/pen/human-v2

AdroitHandRelocate-v1:
  <<: *adroit
  dataset: D4RL/relocate/human-v2

Hopper-v5: &mujoco
  <<: *small
  dataset: mujoco/hopper/medium-v0  # also simple-v0 and expert-v0, for all three locomotion tasks
  n_timesteps: 100000
  batch_size: 1024
  policy_kwargs: dict(net_arch=[1024, 1024])

HalfCheetah-v5:
  <<: *mujoco
  dataset: mujoco/halfcheetah/medium-v0

Walker2d-v5:
  <<: *mujoco
  dataset: mujoco/walker2d/medium-v0
