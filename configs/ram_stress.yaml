# vecenv stress configs/ram_stress.yaml
# Each simulator takes 100 MB in its first reset, and leaks 1 MB a step.
factory: vecenv.testing:SimulatorEnv
num_envs: 8
env_kwargs:
  memory: 100MB
  leak: 1MB
  step_time: 0.01
memory:
  soft_limit: 200MB
  hard_limit: 300MB
  total_limit: 2GB
