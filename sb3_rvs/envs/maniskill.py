"""ManiSkill's peg insertion as an unbatched Gymnasium environment."""

import gymnasium as gym

from sb3_rvs.common.extras import import_optional

# Substrings of SAPIEN's errors when there is no Vulkan driver, and when it rejects every device.
_VULKAN_ERROR_MARKERS = ("vk::createInstance", "failed to find a rendering device")


def make_peg_insertion(**kwargs: object) -> gym.Env:
    """Create one CPU environment with NumPy states, and the joint position control of ManiSkill's demonstrations."""
    tasks = import_optional("mani_skill.envs", "maniskill", "Peg insertion")
    from mani_skill.utils.wrappers import CPUGymWrapper

    default_kwargs = {"obs_mode": "state", "control_mode": "pd_joint_pos", "sim_backend": "physx_cpu"}
    try:
        env = tasks.PegInsertionSideEnv(**default_kwargs | kwargs)
    except RuntimeError as error:
        if not any(marker in str(error) for marker in _VULKAN_ERROR_MARKERS):
            raise
        raise RuntimeError(
            f"ManiSkill found no usable Vulkan driver ({error}). It needs one even with obs_mode='state'. "
            "Install the GPU's Vulkan driver, or Mesa's software driver (lavapipe) in version 25 or later."
        ) from error
    return CPUGymWrapper(env)
