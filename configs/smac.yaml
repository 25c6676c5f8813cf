# This runs as it is, on vecenv's small SMAC-like env. For StarCraft, use instead:
#   factory: smac.env:StarCraft2Env
#   env_kwargs: {map_name: 3m}
factory: vecenv.testing:BattleEnv
multi_agent: true
num_envs: 4
seed: 0
memory:
  soft_limit: 3GiB  # a worker that leaks past this is replaced between episodes
# restart: {spares: 1}  # for StarCraft: a launched game, to take over from one that fails
timeouts:
  start: 600  # the game launches in the first reset
  step: 60
