format: 1
factory: vecenv.testing:FaultyEnv  # a comment
num_envs: 2
num_workers: auto
env_kwargs: {episode_length: 1e1}
wrappers:
  - gymnasium.wrappers:NormalizeReward
  - {factory: gymnasium.wrappers:TimeLimit, kwargs: {max_episode_steps: 3}}
device: none
autoreset_mode: next_step
seed: 3
copy: true
restart: {max_restarts: 20, fatal: [KeyError], keep_attrs: [resets], keep_state: false, spares: 0}
timeouts: {step: 60, start: null}
memory: {hard_limit: 2 GiB, keep_free: 5%}
env_vars: {LEVEL: 010}
transport: auto
