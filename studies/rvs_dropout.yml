# The RvS paper's study of regularization. The Kitchen datasets are Minari's, not the paper's.
n_timesteps: 500000
seeds: [0, 1, 2, 3, 4]
eval_episodes: 200
algorithms:
  rvs_g:
    learning_rate: 1e-3
    mixed_precision: false
    replay_buffer_kwargs: {n_candidates: 1}
    policy_kwargs: {net_arch: [1024, 1024], normalize: false, min_log_std: null, max_joint_classes: 19683}
datasets:
  - {env: sb3_rvs/FourRooms-v0, source: sb3_rvs/fourrooms-random-v0}
  - {env: sb3_rvs/Door-v0, source: sb3_rvs/door-random-v0}
  - {env: sb3_rvs/Pusher-v0, source: sb3_rvs/pusher-random-v0}
  - {env: sb3_rvs/LunarGoal-v0, source: sb3_rvs/lunargoal-random-v0}
  - {env: sb3_rvs/Claw-v0, source: sb3_rvs/claw-random-v0}
  - {env: sb3_rvs/KitchenComplete-v0, source: D4RL/kitchen/complete-v2}
  - {env: sb3_rvs/KitchenPartial-v0, source: D4RL/kitchen/partial-v2}
  - {env: sb3_rvs/KitchenMixed-v0, source: D4RL/kitchen/mixed-v2}
settings:
  policy_kwargs.dropout: [0, 0.1, 0.2, 0.5]
