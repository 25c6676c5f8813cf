"""What test_mlagents.py runs where ML-Agents' trainer can be imported: python -m … NAME BUILD."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

vars(np).setdefault("float", float)

from mlagents.trainers import learn, subprocess_env_manager  # noqa: E402
from mlagents.trainers.action_info import ActionInfo  # noqa: E402
from mlagents.trainers.agent_processor import AgentManager  # noqa: E402
from mlagents.trainers.settings import ConstantSettings, RunOptions, UniformSettings  # noqa: E402
from mlagents.trainers.stats import StatsReporter  # noqa: E402
from mlagents_envs.base_env import ActionTuple  # noqa: E402

from vecenv.compat.mlagents import SubprocessEnvManager  # noqa: E402

PICKER = "Picker?team=0"


class Right:
    """A policy that names the lit lamp."""

    use_recurrent = False

    def get_action(self, deciding, worker_id):
        action = ActionTuple(discrete=deciding.obs[0].argmax(axis=1)[:, None])
        return ActionInfo(action, action, {"action": action}, list(deciding.agent_id))

    def retrieve_previous_action(self, agents):
        return np.zeros((1, 1))

    def __getattr__(self, name):
        return lambda *_: None


def manager_of(kind, build, port):
    factory = learn.create_environment_factory(build, True, False, 7, 1, 60, port, None, os.getcwd())
    manager = kind(factory, RunOptions(), 2)
    manager.set_policy(PICKER, Right())
    return manager


def as_plain(step):
    def fields(agents):
        return {
            name: np.asarray(value, object).tolist() for name, value in vars(agents).items() if name != "obs"
        }

    views = {
        name: [(fields(agents), [sensor.tolist() for sensor in agents.obs]) for agents in both]
        for name, both in step.current_all_step_result.items()
    }
    decided = {name: one.agent_ids for name, one in step.brain_name_to_action_info.items()}
    return views, decided, dict(step.environment_stats)


def same_steps(build):
    results = []
    for kind, port in [(subprocess_env_manager.SubprocessEnvManager, 6000), (SubprocessEnvManager, 6002)]:
        manager = manager_of(kind, build, port)
        seen = {0: [], 1: []}
        steps = manager._reset_env({"level": UniformSettings(seed=1, min_value=1, max_value=4)})
        while min(map(len, seen.values())) < 20:
            for step in steps:
                seen[step.worker_id].append(as_plain(step))
            steps = manager._step()
        results.append(([own[:20] for own in seen.values()], manager.training_behaviors))
        manager.close()
    assert results[0] == results[1]
    assert list(results[1][1]) == [PICKER, "Late?team=0"]


def through_a_kill(build):
    manager = manager_of(SubprocessEnvManager, build, 6000)
    agents = AgentManager(Right(), PICKER, StatsReporter("Picker"), threaded=False)
    trajectories = []
    agents.publish_trajectory_queue(SimpleNamespace(put=trajectories.append))
    manager.set_agent_manager(PICKER, agents)

    def step_until(condition):
        while not condition():
            manager.process_steps(manager.get_steps())

    def of_player(player):
        return [one for one in trajectories if one.agent_id.startswith(f"agent_{player}-")]

    manager.reset({"level": ConstantSettings(value=1)})
    listening = {one.laddr.ip for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host in listening} == {"127.0.0.1"}
    manager.set_env_parameters({"level": ConstantSettings(value=2)})
    step_until(lambda: of_player(0) and len(agents._experience_buffers.get("agent_0-1", ())) == 2)
    before = len(of_player(0))
    others = Path("player-6001.pid").read_text()
    os.kill(int(Path("player-6000.pid").read_text()), signal.SIGKILL)
    step_until(lambda: len(of_player(0)) >= before + 6)
    manager.close()

    assert len([event for event in manager.pool.events if event.env_ids == (0,)]) >= 1
    assert Path("player-6001.pid").read_text() == others
    assert Path("Player-0-before-1.log").exists()
    assert all([step.reward for step in one.steps] == [1] * 5 for one in trajectories)
    assert all(len(step.group_status) == 2 for one in trajectories for step in one.steps)
    old, new = of_player(0)[:before], of_player(0)[before:]
    assert not {one.agent_id for one in old} & {one.agent_id for one in new}
    assert {step.obs[1][0] for one in new for step in one.steps} == {2}, "it has the parameters"
    assert new[0].next_obs[1][1] != old[0].next_obs[1][1], "it has another seed"
    assert not any(agent in agents._experience_buffers for agent in {one.agent_id for one in old})


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
