# Atoms of behavior. To train on your own demonstrations, pass -params "dataset:'path'"

default: &small
  policy: MlpPolicy
  n_timesteps: 20000

# A built-in recipe, which needs no download. Most episodes have low returns, so the policy conditions on a high one.
Pendulum-v1:
  <<: *small
  dataset: sb3_rvs/pendulum-mixed-v0
  conditioning: return
  horizon: 4

# Diffusion Policy's demonstrations, unpacked in the working directory.
gym_pusht/PushT-v0:
  <<: *small
  dataset: pusht_cchi_v7_replay.zarr
  n_timesteps: 8000
  learning_rate: lin_0.003
  n_atoms: 16
  history: 2
  relative_to: [0, 1]
  origin_noise: 3
  stall_tolerance: 0.25
  blend_radius: 1.3
  # RL Zoo passes this string to eval() in a scope that has not imported sb3_rvs.
  policy_kwargs: >-
    dict(features_extractor_class=__import__("sb3_rvs").PushTFeatures, optimizer_class=__import__("sb3_rvs").Muon)

# ManiSkill's motion-planned state demonstrations. Arm actions are relative, and the gripper action is absolute.
sb3_rvs/PegInsertionSide-v0:
  <<: *small
  dataset: demos/PegInsertionSide-v1/motionplanning/peg.h5
  n_timesteps: 6000
  learning_rate: lin_0.003
  relative_to: [0, 1, 2, 3, 4, 5, 6, null]
  origin_noise: 0.005
  n_action_steps: 8
  policy_kwargs: >-
    dict(net_arch=[128, 128, 128], optimizer_class=__import__("sb3_rvs").Muon,
    features_extractor_class=__import__("sb3_rvs").PegInsertionFeatures)
  vec_env_wrapper: sb3_rvs.VecSuccess
