# Training on only the first steps that each explorer collected.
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
    collect: [icm, proto, diayn]
    n_steps: 10000000
    collect_kwargs: {paper_settings: true}
    prefix: [100000, 500000, 1000000, 2000000, 5000000, 10000000]
