# ExORL's hyperparameters for the sb3_rvs/ control tasks. Pass the dataset with -params "dataset:'path'".
default:
  policy: MlpPolicy
  dataset_kwargs: dict(prefix=1_000_000)
  n_timesteps: 500000
  learning_rate: !!float 1e-4
  batch_size: 1024
  tau: 0.01
  policy_delay: 1
  reward_scale: 1
  mixed_precision: false
  alpha: 2.5
  policy_kwargs: dict(net_arch=[1024, 1024], architecture="exorl", normalize=False)

# The original hyperparameters of Fujimoto and Gu.
Hopper-v5: &mujoco
  policy: MlpPolicy
  dataset: mujoco/hopper/medium-v0
  n_timesteps: 1000000
  learning_rate: !!float 3e-4
  tau: 0.005
  policy_delay: 2
  target_actor: true
  target_noise_clip: 0.5
  noisy_actor: false
  first_critic_only: true
  reward_scale: 1
  mixed_precision: false
  policy_kwargs: dict(architecture="plain")

HalfCheetah-v5:
  <<: *mujoco
  dataset: mujoco/halfcheetah/medium-v0

Walker2d-v5:
  <<: *mujoco
  dataset: mujoco/walker2d/medium-v0
