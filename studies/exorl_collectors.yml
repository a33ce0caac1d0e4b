# ExORL's main study: every exploration algorithm with every offline algorithm.
n_timesteps: 500000
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
algorithms:
  offline_td3: &paper
    learning_rate: 1e-4
    batch_size: 1024
    policy_delay: 1
    reward_scale: 1
    mixed_precision: false
    policy_kwargs: {net_arch: [1024, 1024], architecture: exorl, normalize: false}
  td3_bc: *paper
  crr: *paper
  cql: *paper
  # ExORL's BC is the same actor with a squared-error loss, which is TD3+BC with no weight on Q.
  bc: {<<: *paper, algo: td3_bc, alpha: 0}
datasets:
  - env: [sb3_rvs/WalkerStand-v0, sb3_rvs/WalkerWalk-v0, sb3_rvs/WalkerRun-v0]
    collect_env: sb3_rvs/WalkerStand-v0
    collect: [random, icm, disagreement, rnd, apt, proto, diayn, smm, aps]
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
  - env: [sb3_rvs/CheetahRun-v0]
    collect_env: sb3_rvs/CheetahRun-v0
    collect: [random, icm, disagreement, rnd, apt, proto, diayn, smm, aps]
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
  - env: [sb3_rvs/CartpoleSwingup-v0]
    collect_env: sb3_rvs/CartpoleSwingup-v0
    collect: [random, icm, disagreement, rnd, apt, proto, diayn, smm, aps]
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
  - env: [
      sb3_rvs/JacoReachTopLeft-v0,
      sb3_rvs/JacoReachTopRight-v0,
      sb3_rvs/JacoReachBottomLeft-v0,
      sb3_rvs/JacoReachBottomRight-v0,
    ]
    collect_env: sb3_rvs/JacoReachTopLeft-v0
    collect: [random, icm, disagreement, rnd, apt, proto, diayn, smm, aps]
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
  - env: [
      sb3_rvs/PointMassMazeTopLeft-v0,
      sb3_rvs/PointMassMazeTopRight-v0,
      sb3_rvs/PointMassMazeBottomLeft-v0,
      sb3_rvs/PointMassMazeBottomRight-v0,
    ]
    collect_env: sb3_rvs/PointMassMazeTopLeft-v0
    collect: [random, icm, disagreement, rnd, apt, proto, diayn, smm, aps]
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
