# The full hyperparameters of the RvS paper (Emmons et al., 2022). Use with: -conf zoo_configs/paper/rvs_g.yml
# The paper trained on D4RL's own files. Minari's datasets are regenerated, so scores will differ.
# Goals are sampled as in the authors' code: the earlier and the later of two uniform indices of an episode.

AntMaze_UMaze-v4: &antmaze
  policy: MlpPolicy
  dataset: D4RL/antmaze/umaze-v1
  n_timesteps: 20000
  batch_size: 16384
  learning_rate: !!float 1e-3
  validation_fraction: 0.1
  mixed_precision: false
  policy_kwargs: dict(net_arch=[1024, 1024], head="gaussian", min_log_std=None, normalize=False)
  replay_buffer_kwargs: dict(sampling="pairs", n_candidates=1)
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

sb3_rvs/KitchenComplete-v0: &complete
  policy: MlpPolicy
  dataset: D4RL/kitchen/complete-v2
  n_timesteps: 478516  # 50 epochs of 2.45M samples
  batch_size: 256
  learning_rate: !!float 1e-3
  mixed_precision: false
  policy_kwargs: dict(net_arch=[1024, 1024], head="gaussian", min_log_std=None, normalize=False, dropout=0.1)
  replay_buffer_kwargs: dict(sampling="pairs", n_candidates=1)

sb3_rvs/KitchenPartial-v0: &partial
  <<: *complete
  dataset: D4RL/kitchen/partial-v2

sb3_rvs/KitchenMixed-v0: &mixed
  <<: *complete
  dataset: D4RL/kitchen/mixed-v2

# The other Kitchen command modes use the same hyperparameters.
sb3_rvs/Kitchen-v0: *complete
sb3_rvs/KitchenOne-v0: *complete
sb3_rvs/KitchenRandom-v0: *complete
sb3_rvs/KitchenDynamic-v0: *complete
sb3_rvs/KitchenCompleteOne-v0: *complete
sb3_rvs/KitchenCompleteRandom-v0: *complete
sb3_rvs/KitchenCompleteDynamic-v0: *complete
sb3_rvs/KitchenPartialOne-v0: *partial
sb3_rvs/KitchenPartialRandom-v0: *partial
sb3_rvs/KitchenPartialDynamic-v0: *partial
sb3_rvs/KitchenMixedOne-v0: *mixed
sb3_rvs/KitchenMixedRandom-v0: *mixed
sb3_rvs/KitchenMixedDynamic-v0: *mixed

# Ten epochs over all 1,275 pairs of states of each episode. The claw's joint softmax has 19,683 classes.
sb3_rvs/FourRooms-v0: &gcsl
  policy: MlpPolicy
  dataset: sb3_rvs/fourrooms-random-v0
  n_timesteps: 49805
  batch_size: 256
  learning_rate: !!float 1e-3
  mixed_precision: false
  policy_kwargs: dict(net_arch=[1024, 1024], dropout=0.1, normalize=False, max_joint_classes=19683)
  replay_buffer_kwargs: dict(sampling="pairs", n_candidates=1)

sb3_rvs/Door-v0:
  <<: *gcsl
  dataset: sb3_rvs/door-random-v0
  n_timesteps: 99609

sb3_rvs/Pusher-v0:
  <<: *gcsl
  dataset: sb3_rvs/pusher-random-v0
  n_timesteps: 498047

sb3_rvs/LunarGoal-v0:
  <<: *gcsl
  dataset: sb3_rvs/lunargoal-random-v0
  n_timesteps: 99609

sb3_rvs/Claw-v0:
  <<: *gcsl
  dataset: sb3_rvs/claw-random-v0
  n_timesteps: 498047
