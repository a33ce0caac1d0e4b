# ReBRAC's hyperparameters, as CORL runs them on D4RL. The penalties are those for medium data.
Hopper-v5: &mujoco
  policy: MlpPolicy
  dataset: mujoco/hopper/medium-v0
  n_timesteps: 1000000
  learning_rate: !!float 1e-3
  batch_size: 1024
  tau: 0.005
  reward_scale: 1
  mixed_precision: false
  policy_kwargs: dict(normalize=False)
  actor_penalty: 0.01  # medium-replay: 0.05 and 0.5; medium-expert: 0.1 and 0.01
  critic_penalty: 0.01

HalfCheetah-v5:
  <<: *mujoco
  dataset: mujoco/halfcheetah/medium-v0
  actor_penalty: 0.001  # medium-replay: 0.01 and 0.001; medium-expert: 0.01 and 0.1
  critic_penalty: 0.01

Walker2d-v5:
  <<: *mujoco
  dataset: mujoco/walker2d/medium-v0
  actor_penalty: 0.05  # medium-replay: 0.05 and 0.01; medium-expert: 0.01 and 0.01
  critic_penalty: 0.1

AntMaze_UMaze-v4: &antmaze_umaze
  <<: *mujoco
  dataset: D4RL/antmaze/umaze-v1
  env_wrapper: sb3_rvs.envs.mazes.EvaluationCells
  vec_env_wrapper: sb3_rvs.VecSuccess
  hindsight: false
  learning_rate: !!float 5e-5
  actor_learning_rate: !!float 3e-4
  batch_size: 256
  gamma: 0.999
  reward_scale: 100
  actor_penalty: 0.003
  critic_penalty: 0.002

sb3_rvs/AntMazeUMazeEval-v0: *antmaze_umaze
