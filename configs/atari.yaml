# Needs: pip install ale-py
env: ale_py:ALE/Pong-v5
num_envs: 8
env_kwargs:
  obs_type: grayscale
wrappers:
  - factory: gymnasium.wrappers:FrameStackObservation
    kwargs: {stack_size: 4}
  - gymnasium.wrappers:RecordEpisodeStatistics
