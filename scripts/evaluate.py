"""Play each of some envs from many seeds, and print their scores with confidence intervals.

    python scripts/evaluate.py MiniGrid-Empty-5x5-v0 MiniGrid-Empty-8x8-v0 --import minigrid \\
        --wrapper minigrid.wrappers:ImgObsWrapper --episodes 50

The envs must have the same spaces, after the wrappers. Without --policy the actions are random.
"""

import argparse
import copy
import importlib
import math
import pkgutil
import statistics

import gymnasium
from gymnasium.vector.utils import concatenate, create_empty_array

import vecenv

Z = statistics.NormalDist().inv_cdf(0.975)


def random_policy(space):
    """Its draws depend on the task alone, so the table repeats."""
    spaces = {}  # by env

    def policy(obs, task, first, env_ids):
        for env, own, begins in zip(env_ids, task, first):
            if begins:
                spaces[env] = copy.deepcopy(space)
                spaces[env].seed(own.seed)
        return concatenate(
            space, [spaces[env].sample() for env in env_ids], create_empty_array(space, len(task))
        )

    return policy


def row(name, groups):
    """The mean of the groups' mean scores, with a 95% interval from the normal approximation."""
    scores = [[episode.score for episode in group] for group in groups]
    episodes = [episode for group in groups for episode in group]
    mean = statistics.fmean(map(statistics.fmean, scores))
    margin = Z * math.sqrt(sum(statistics.variance(own) / len(own) for own in scores)) / len(scores)
    length = statistics.fmean(episode.length for episode in episodes)
    crashed = sum(episode.crashed for episode in episodes)
    return (
        name,
        str(len(episodes)),
        f"{mean:.4g}",
        f"{mean - margin:.4g} to {mean + margin:.4g}",
        f"{length:.1f}",
        str(crashed),
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ids", nargs="+", metavar="ENV", help="Gymnasium ids")
    parser.add_argument("--episodes", type=int, default=50, help="for each env")
    parser.add_argument("--seed", type=int, default=0, help="of each env's first episode")
    parser.add_argument(
        "--policy", help="module:function, from a NumPy batch of observations to their actions"
    )
    parser.add_argument("--wrapper", action="append", default=[], help="module:callable")
    parser.add_argument(
        "--import", action="append", default=[], dest="modules", help="a module that registers the ids"
    )
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--num-envs", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.episodes < 2:
        parser.error("an interval needs at least 2 episodes")
    for module in arguments.modules:
        importlib.import_module(module)

    played = {name: [] for name in arguments.ids}
    seeds = range(arguments.seed, arguments.seed + arguments.episodes)
    tasks = [vecenv.Task(seed, env_kwargs={"id": name}) for name in played for seed in seeds]
    wrappers = list(map(pkgutil.resolve_name, arguments.wrapper))
    options = {"env_kwargs": {"id": arguments.ids[0]}, "wrappers": wrappers, "device": None}
    with vecenv.make(gymnasium.make, arguments.num_envs, **options) as envs:
        if arguments.policy:
            policy, inputs = pkgutil.resolve_name(arguments.policy), ()
        else:
            policy, inputs = random_policy(envs.single_action_space), ("task", "first", "env_ids")
        for episode in envs.play(policy, tasks, inputs=inputs, max_steps=arguments.max_steps):
            played[episode.task.env_kwargs["id"]].append(episode)

    rows = [("task", "episodes", "score", "95% interval", "length", "crashed")]
    rows += [row(name, [episodes]) for name, episodes in played.items()]
    rows.append(row("all", played.values()))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


if __name__ == "__main__":
    main()
