"""What test_tianshou.py runs where Tianshou can be imported."""

import functools
import os
import signal

import gymnasium
import numpy as np
import pettingzoo
import torch
from tianshou import env as theirs
from tianshou.algorithm import PPO
from tianshou.algorithm.algorithm_base import Policy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

import vecenv
from tests.support import assert_same
from vecenv.compat.tianshou import SubprocVectorEnv

CARTPOLE = functools.partial(gymnasium.make, "CartPole-v1")


def tictactoe():
    return theirs.PettingZooEnv(pettingzoo.make("aec", "classic/tictactoe-v3"))


def kill(envs, env):
    os.kill(envs.pool.workers[env].pid, signal.SIGKILL)


def played(envs, choose):
    rng = np.random.default_rng(0)
    results = [envs.seed(3), envs.reset(), envs.reset([2], seed=9)]
    latest = list(results[1][0][:2]) + list(results[2][0])
    envs.set_env_attr("gravity", 20.0, [1])
    for _ in range(60):
        ids = rng.permutation(3)[: rng.integers(1, 4)].tolist()
        results.append(envs.step(np.array([choose(rng, latest[env]) for env in ids]), ids))
        for env, obs, terminated in zip(ids, results[-1][0], results[-1][2]):
            latest[env] = obs
            if terminated:
                results.append(envs.reset(int(env)))
                latest[env] = results[-1][0][0]
    results += [envs.get_env_attr("missing"), envs.action_space, len(envs)]
    envs.close()
    return results


def same_batches():
    choices = {
        CARTPOLE: lambda rng, obs: rng.integers(2),
        functools.partial(gymnasium.make, "Pendulum-v1"): lambda rng, obs: rng.random(1),
        tictactoe: lambda rng, obs: rng.choice(np.flatnonzero(obs["mask"])),
    }
    for factory, choose in choices.items():
        original = played(theirs.SubprocVectorEnv([factory] * 3), choose)
        assert_same(played(SubprocVectorEnv([factory] * 3, num_workers=1), choose), original)


def ppo_for(envs):
    torch.manual_seed(0)
    np.random.seed(0)
    envs.seed(0)
    actor = DiscreteActor(
        preprocess_net=Net(state_shape=4, hidden_sizes=[16]), action_shape=2, softmax_output=False
    )
    critic = DiscreteCritic(preprocess_net=Net(state_shape=4, hidden_sizes=[16]))
    policy = DiscreteActorPolicy(actor=actor, action_space=envs.action_space[0])
    return PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory(lr=1e-3))


def ppo_through_kills():
    weights = []
    for kind in (theirs.SubprocVectorEnv, SubprocVectorEnv):
        envs = kind([CARTPOLE] * 3)
        ppo = ppo_for(envs)
        kills = [0, 1, 2, 0] if kind is SubprocVectorEnv else []
        parameters = OnPolicyTrainerParams(
            training_collector=Collector(ppo, envs, VectorReplayBuffer(3000, 3)),
            training_fn=lambda *_, envs=envs, kills=kills: kills and kill(envs, kills.pop()),
            max_epochs=1,
            epoch_num_steps=1500,
            collection_step_num_env_steps=300,
            update_step_num_repetitions=2,
            batch_size=64,
            show_progress=False,
            verbose=False,
        )
        ppo.run_training(parameters)
        weights.append(torch.cat([parameter.flatten() for parameter in ppo.parameters()]))
        envs.close()
    assert envs.pool.stats()["resumed"] == 4
    assert weights[0].equal(weights[1])


class Left(Policy):
    """The asynchronous collector needs a `policy` entry and a state."""

    def forward(self, batch, state=None):
        blank = np.zeros((len(batch), 1))
        return Batch(act=np.zeros(len(batch), int), policy=Batch(note=blank), state=blank)


def asynchronous_with_a_crash_row():
    envs = SubprocVectorEnv(
        [CARTPOLE] * 3, wait_num=2, timeout=0.01, restart=vecenv.RestartPolicy(replay=False)
    )
    collector = AsyncCollector(Left(envs.action_space[0]), envs, VectorReplayBuffer(30_000, 3))
    collector.reset()
    collector.collect(n_step=30)
    kill(envs, 1)
    while "crashed" not in collector.buffer.info.get_keys():
        collector.collect(n_step=30)
    collector.collect(n_episode=9)
    rows = collector.buffer[collector.buffer.sample_indices(0)]
    assert rows.info.crashed.sum() == 1
    assert rows.truncated.tolist() == rows.info.crashed.tolist()
    assert rows.rew.tolist() == (~rows.info.crashed).tolist()
    assert set(rows.info.env_id) == {0, 1, 2}
    envs.close()
