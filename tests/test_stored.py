"""What users stored with a release opens, whole. Each sample in `stored/` is named after its commit or format."""

import functools
import json
import sys

import gymnasium
import pytest
from gymnasium import wrappers

import vecenv
from tests.pool.recovery.replaying import Wander
from tests.support import ROOT, run

STORED = ROOT / "tests" / "stored"


class Tally(gymnasium.Wrapper):
    state = None

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_checkpoint_with_every_kind_of_part_goes_on_as_it_did(make, caplog):
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor
    sample = json.loads((STORED / "checkpoint-00bc3e7.json").read_text())
    chain = [wrappers.RecordEpisodeStatistics, wrappers.NormalizeObservation, wrappers.NormalizeReward]
    envs = make("CartPole-v1", 2, wrappers=[*chain, Tally, monitor], seed=0)
    envs.load_state_dict(sample["checkpoint"])
    assert envs.get_attr("gravity") == (1.6, 3.7)
    assert envs.get_attr("total_steps") == (30, 30)
    assert envs.get_attr("state")[1]["weights"].tolist() == [0, 1, 2]
    assert envs.stats()["recent_returns"] == sample["checkpoint"]["stats"]["recent_returns"]
    assert [envs.reset()[0].tolist(), envs.step([0, 1])[1].tolist()] == sample["what_followed"]
    assert not caplog.text
    envs.load_state_dict(sample["checkpoint"])
    assert envs.resume()[1]["resumed"].tolist() == [False, False]


def wandering(maker=vecenv.make, **options):
    """The pool of the samples that have episodes. Its picture is large enough to be sampled."""
    return maker(Wander, env_kwargs={"padding": 2000}, wrappers=[wrappers.NormalizeReward], **options)


def test_a_checkpoint_of_format_2_goes_on_in_mid_episode(make):
    sample = json.loads((STORED / "checkpoint-format-2.json").read_text())
    envs = wandering(make)
    envs.load_state_dict(sample["checkpoint"])
    assert envs.resume()[1]["resumed"].tolist() == [True]
    assert [envs.step(envs.sample_actions())[1].item() for _ in range(10)] == sample["what_followed"]


@pytest.mark.filterwarnings("error")
def test_a_crash_file_of_format_1_plays_with_no_difference():
    assert wandering(functools.partial(vecenv.replay, STORED / "crash-format-1.npz")) == 5


def test_a_log_folder_gives_the_report_that_it_did():
    report = json.loads(
        run(sys.executable, "-m", "vecenv", "report", STORED / "logs-00bc3e7", "--json").stdout
    )
    (failure,) = report["runs"][0]["failures"]
    for event in failure["events"]:
        assert [event.pop(key) for key in ("resumed", "crash_file", "not_resumed")] == [[], None, None]
    assert report["runs"] == json.loads((STORED / "logs-00bc3e7.json").read_text())
    assert not report["skipped"]


def test_a_config_gives_the_pool_that_it_did():
    with vecenv.make_from_config(STORED / "config-00bc3e7.yaml") as envs:
        assert envs.reset()[0][:, 0].tolist() == [1742692732, 1560023975]
        assert [envs.step([0, 0])[3][0] for _ in range(4)] == [False, False, True, False]
        assert envs.get_attr("episode_length") == (10, 10)
