"""Launch N workers: python scripts/launch_workers.py 8"""

import sys

import vecenv

count = int(sys.argv[1]) if len(sys.argv) > 1 else 4
with vecenv.make("CartPole-v1", count, num_workers=count, device=None) as envs:
    envs.reset()
    print(*envs.workers, sep="\n")
