# Needs: pip install mpe2
factory: mpe2.simple_spread_v4:parallel_env
multi_agent: true
num_envs: 16
env_kwargs:
  max_cycles: 25
