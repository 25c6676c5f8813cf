# Needs a Unity build, and mlagents-envs: see docs/multi-agent.md.
factory: vecenv:unity_player
multi_agent: true
num_envs: 4
env_kwargs:  # unity_player's arguments
  file_name: builds/3DBall.x86_64
  no_graphics: true
  time_scale: 20
log_dir: logs/unity
