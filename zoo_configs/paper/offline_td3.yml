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
  policy_kwargs: dict(net_arch=[1024, 1024], architecture="exorl", normalize=False)
