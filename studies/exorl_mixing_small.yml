# The mixing study with a compute budget that suits a laptop.
n_timesteps: 4000
seeds: [100, 101, 102]
eval_episodes: 5
algorithms:
  offline_td3: {n_steps: 3, tau: 0.05, gamma: 0.95}
datasets:
  - env: [sb3_rvs/WalkerStand-v0, sb3_rvs/WalkerWalk-v0]
    collect_env: sb3_rvs/WalkerStand-v0
    collect:
      - {supervised: 100, proto: 0}
      - {supervised: 75, proto: 25}
      - {supervised: 0, proto: 100}
    n_steps: 40000
    n_episodes: 40
