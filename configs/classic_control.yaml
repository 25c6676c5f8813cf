# vecenv run configs/classic_control.yaml
env: CartPole-v1
num_envs: 64
num_workers: 2
device: cpu
seed: 0
