"""The figures in the docs: python -m scripts.benchmark [SECTION ...]

It prints each figure beside its target, and draws docs/performance.png.
"""

import argparse
import logging

from scripts.benchmark.cluster import cluster, inside_namespace
from scripts.benchmark.crash_path import crash_path
from scripts.benchmark.engine import generators, many_cores, protocol, release
from scripts.benchmark.external import external
from scripts.benchmark.in_workers import in_workers
from scripts.benchmark.learning import learning
from scripts.benchmark.replay import long_episode, replay
from scripts.benchmark.restarts import restarts
from scripts.benchmark.rollouts import batched, rollouts
from scripts.benchmark.stepping import agents, first_ready, growth, neighbours, policies, speed, waits
from scripts.benchmark.supervision import failures, starting
from scripts.benchmark.tasks import many_tasks, uneven_episodes, waiting_envs

SECTIONS = {
    f.__name__: f
    for f in (
        speed,
        release,
        generators,
        protocol,
        rollouts,
        in_workers,
        learning,
        uneven_episodes,
        waiting_envs,
        many_tasks,
        batched,
        many_cores,
        agents,
        starting,
        failures,
        crash_path,
        restarts,
        replay,
        long_episode,
        external,
        policies,
        waits,
        neighbours,
        first_ready,
        growth,
        cluster,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--inside-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    if arguments.inside_namespace:
        inside_namespace()
    else:
        for name in arguments.sections or SECTIONS:
            SECTIONS[name]()
