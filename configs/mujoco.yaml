# Needs: pip install "gymnasium[mujoco]"
env: HalfCheetah-v5
num_envs: 16
obs_dtype: float32
env_vars:
  MUJOCO_GL: disable  # egl, to render with no display
