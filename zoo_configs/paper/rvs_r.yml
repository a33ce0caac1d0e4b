# The full hyperparameters of the RvS paper (Emmons et al., 2022). Use with: -conf zoo_configs/paper/rvs_r.yml
# The paper trained on D4RL's own files. Minari's datasets are regenerated, so scores will differ.
# Their AntMaze and Kitchen rewards may differ from D4RL's, so those keep the default target return, not the paper's
# 1.1 times the expert's return.

AntMaze_UMaze-v4: &antmaze
  policy: MlpPolicy
  dataset: D4RL/antmaze/umaze-v1
  n_timesteps: 20000
  batch_size: 16384
  learning_rate: !!float 1e-3
  validation_fraction: 0.1
  mixed_precision: false
  policy_kwargs: dict(net_arch=[1024, 1024], head="gaussian", min_log_std=None, normalize=False)
  replay_buffer_kwargs: dict(favour_best=False)
  cap_returns: false
  env_wrapper: sb3_rvs.envs.mazes.EvaluationCells
  vec_env_wrapper: sb3_rvs.VecSuccess

AntMaze_Medium-v4: &antmaze_medium
  <<: *antmaze
  dataset: D4RL/antmaze/medium-play-v1

AntMaze_Medium_Diverse_GR-v4:
  <<: *antmaze
  dataset: D4RL/antmaze/medium-diverse-v1

AntMaze_Large-v4: &antmaze_large
  <<: *antmaze
  dataset: D4RL/antmaze/large-play-v1

AntMaze_Large_Diverse_GR-v4:
  <<: *antmaze
  dataset: D4RL/antmaze/large-diverse-v1

# These ids already include the EvaluationCells wrapper.
sb3_rvs/AntMazeUMazeEval-v0: *antmaze
sb3_rvs/AntMazeMediumEval-v0: *antmaze_medium
sb3_rvs/AntMazeLargeEval-v0: *antmaze_large

sb3_rvs/KitchenComplete-v0: &kitchen
  policy: MlpPolicy
  dataset: D4RL/kitchen/complete-v2
  n_timesteps: 478516  # 50 epochs of 2.45M samples
  batch_size: 256
  learning_rate: !!float 1e-3
  mixed_precision: false
  policy_kwargs: dict(net_arch=[1024, 1024], head="gaussian", min_log_std=None, normalize=False, dropout=0.1)
  replay_buffer_kwargs: dict(favour_best=False)
  cap_returns: false

sb3_rvs/KitchenPartial-v0:
  <<: *kitchen
  dataset: D4RL/kitchen/partial-v2

sb3_rvs/KitchenMixed-v0:
  <<: *kitchen
  dataset: D4RL/kitchen/mixed-v2

# These read D4RL's files from the working directory. The target return is random + p * (expert - random), with p = 1.1
# for medium-expert. Other files: 0.9 for hopper and walker2d medium-replay and for walker2d medium, 0.6 for
# hopper medium, and 0.4 for the rest.
Hopper-v5: &gym
  policy: MlpPolicy
  dataset: hopper_medium_expert-v2.hdf5
  target_return: 3559.8
  n_timesteps: 299072  # 2000 epochs of 2.45M samples
  batch_size: 16384
  learning_rate: !!float 1e-3
  mixed_precision: false
  policy_kwargs: dict(net_arch=[1024, 1024], head="gaussian", min_log_std=None, normalize=False)
  replay_buffer_kwargs: dict(favour_best=False)
  cap_returns: false

HalfCheetah-v5:
  <<: *gym
  dataset: halfcheetah_medium_expert-v2.hdf5
  target_return: 13376.5

Walker2d-v5:
  <<: *gym
  dataset: walker2d_medium_expert-v2.hdf5
  target_return: 5051.4
