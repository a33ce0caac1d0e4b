# The RvS paper's study of action distributions, plus this package's truncated Gaussian. A Gaussian needs continuous
# actions, so this study uses random maze datasets instead of the paper's GCSL tasks.
n_timesteps: 500000
seeds: [0, 1, 2, 3, 4]
eval_episodes: 200
algorithms:
  rvs_g:
    learning_rate: 1e-3
    mixed_precision: false
    replay_buffer_kwargs: {n_candidates: 1}
    policy_kwargs: {net_arch: [1024, 1024], dropout: 0.1, normalize: false, min_log_std: null}
datasets:
  - {env: [PointMaze_UMaze-v3, PointMaze_Medium-v3], collect: random, n_steps: 500000}
settings:
  policy_kwargs.head: [gaussian, truncated, categorical]
