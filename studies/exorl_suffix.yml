# Training on only the last steps that an explorer collected. The suffix sizes are not from the paper.
n_timesteps: 500000
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
algorithms:
  offline_td3:
    learning_rate: 1e-4
    batch_size: 1024
    policy_delay: 1
    reward_scale: 1
    mixed_precision: false
    policy_kwargs: {net_arch: [1024, 1024], architecture: exorl, normalize: false}
datasets:
  - env: [sb3_rvs/WalkerWalk-v0, sb3_rvs/WalkerRun-v0]
    collect_env: sb3_rvs/WalkerStand-v0
    collect: icm
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
    suffix: [100000, 250000, 500000, 750000, 1000000]
