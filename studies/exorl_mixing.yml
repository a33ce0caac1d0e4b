# Each dataset has 1,000 episodes, sampled from supervised and Proto data in these percentages.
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
datasets:
  - env: [sb3_rvs/WalkerStand-v0, sb3_rvs/WalkerWalk-v0]
    collect_env: sb3_rvs/WalkerStand-v0
    collect:
      - {supervised: 100, proto: 0}
      - {supervised: 75, proto: 25}
      - {supervised: 50, proto: 50}
      - {supervised: 25, proto: 75}
      - {supervised: 0, proto: 100}
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
    n_episodes: 1000
  - env: [sb3_rvs/CheetahRun-v0, sb3_rvs/CheetahRunBackward-v0]
    collect_env: sb3_rvs/CheetahRun-v0
    collect:
      - {supervised: 100, proto: 0}
      - {supervised: 75, proto: 25}
      - {supervised: 50, proto: 50}
      - {supervised: 25, proto: 75}
      - {supervised: 0, proto: 100}
    n_steps: 1000000
    collect_kwargs: {paper_settings: true}
    n_episodes: 1000
