# IQL's hyperparameters, as CORL runs them on D4RL's medium datasets and on the U AntMaze.
# The authors normalize rewards in all three locomotion tasks: -params "reward_scale:'return_range'"
HalfCheetah-v5: &mujoco
  policy: MlpPolicy
  dataset: mujoco/halfcheetah/medium-v0
  n_timesteps: 1000000
  learning_rate: !!float 3e-4
  cosine_decay: true
  tau: 0.005
  policy_delay: 1
  expectile: 0.7
  beta: 3.0
  reward_scale: 1
  mixed_precision: false

Hopper-v5:
  <<: *mujoco
  dataset: mujoco/hopper/medium-v0
  tau: 0.001
  deterministic_actor: true
  reward_scale: return_range

Walker2d-v5:
  <<: *mujoco
  dataset: mujoco/walker2d/medium-v0

AntMaze_UMaze-v4: &antmaze_umaze
  <<: *mujoco
  dataset: D4RL/antmaze/umaze-v1
  env_wrapper: sb3_rvs.envs.mazes.EvaluationCells
  vec_env_wrapper: sb3_rvs.VecSuccess
  hindsight: false
  expectile: 0.9
  beta: 10.0
  replay_buffer_kwargs: dict(reward_shift=-1)

sb3_rvs/AntMazeUMazeEval-v0: *antmaze_umaze
