"""The serial model of one env, and results of either kind of pool in the form that it checks."""

import copy
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

from scripts.model.envs import KEY, LINEAGE, Walk


@dataclass
class Row:
    view: dict  # each agent's observation
    info: dict
    rewards: dict = field(default_factory=dict)  # those that are not zero
    terminated: bool = False
    truncated: bool = False
    crashed: bool = False
    final_view: dict | None = None
    final_info: dict | None = None


def single_rows(obs, reward=None, terminated=None, truncated=None, info=None):
    def own(merged, i):
        return {key: merged[key][i] for key in ("steps", "text") if key in merged and merged[f"_{key}"][i]}

    rows = [Row({"agent": tuple(one)}, own(info, i)) for i, one in enumerate(obs.tolist())]
    for i, row in enumerate(rows if reward is not None else ()):
        row.rewards = {"agent": reward[i]} if reward[i] else {}
        row.terminated, row.truncated = terminated[i], truncated[i]
        row.crashed = "crashed" in info and info["crashed"][i]
        if "final_obs" in info and info["_final_obs"][i]:
            row.final_view, row.final_info = (
                {"agent": tuple(info["final_obs"][i])},
                own(info["final_info"], i),
            )
    return rows


def multi_rows(step, specs):
    def by_agent(batches, i, values, wanted):
        found = {}
        for behavior, batch in batches.items():
            for slot in wanted(batch)[i].nonzero()[0]:
                found[specs[behavior].agent_names[slot]] = values(batch)[i, slot].tolist()
        return found

    def view(of, i):
        seen = by_agent(of.behaviors, i, lambda batch: batch.obs, lambda batch: batch.present)
        return {name: tuple(obs) for name, obs in seen.items()}

    rows = []
    for i in range(len(step.env_ids)):
        rewards = by_agent(step.behaviors, i, lambda batch: batch.reward, lambda batch: batch.reward)
        rows.append(
            Row(view(step, i), step.infos[i], rewards, step.terminated[i], step.truncated[i], step.crashed[i])
        )
        if step.final is not None and (step.terminated[i] or step.truncated[i]):
            rows[-1].final_view, rows[-1].final_info = view(step.final, i), step.final.infos[i]
    return rows


def rollout_rows(batch, t, same_step, specs):
    """Those of its step `t`. `specs` are for several agents, whose infos a rollout also keeps."""
    if specs is None:
        after = np.concatenate([batch.obs[1:], batch.last_obs[None]])[t]
        flags = batch.terminated[t], batch.truncated[t], {"crashed": batch.crashed[t]}
        rows = single_rows(after, batch.reward[t], *flags)
        for row, last, valid in zip(rows, batch.next_obs[t].tolist(), batch.valid[t]):
            row.info, view = mock.ANY, {"agent": tuple(last)}
            if same_step and (row.terminated or row.truncated):
                row.final_view, row.final_info = view, mock.ANY
            assert not valid or view == (row.final_view or row.view)
        return rows

    def at(step, t):
        def pick(fields):
            return {
                name: value[t] for name, value in vars(fields).items() if type(value) in (np.ndarray, list)
            }

        behaviors = {name: replace(agents, **pick(agents)) for name, agents in step.behaviors.items()}
        return replace(step, behaviors=behaviors, **pick(step))

    after = at(batch.seen, t + 1) if t + 1 < len(batch.valid) else batch.last
    return multi_rows(replace(after, final=at(batch.result, t) if same_step else None), specs)


class SerialEnv:
    """What a plain loop would give, with a crash row wherever the env has really begun anew."""

    def __init__(self, index, several, mode):
        self.walk, self.mode, self.several = Walk(index, index, several), mode, several
        self.lineages = {index}
        self.level, self.crash_rows = 0, 0
        self.ended = self.crashed = False
        self.sent = None  # the actions and level of a step that has not been received

    def send(self, actions):
        self.sent = {name: actions[name] for name in self.walk.agents}, self.level

    def begin(self, row, seed, level):
        """`row` must show the start of an episode."""
        first = next(iter(row.view.values()))
        if first[LINEAGE] != self.walk.lineage:
            assert first[LINEAGE] not in self.lineages, "an earlier seed has come back"
            self.lineages.add(first[LINEAGE])
            self.walk = Walk(self.walk.index, first[LINEAGE], self.several)
            seed = first[KEY] if seed is None else seed
        else:
            assert not self.crashed, "a crash row with no rebuild"
        self.walk.reset(seed, level)
        assert row.view == self.walk.view(), f"{row} does not begin {vars(self.walk)}"
        assert row.info in (self.walk.info(), None)
        self.ended = self.crashed = False
        self.sent = None

    def receive(self, row):
        (actions, level), self.sent = self.sent, None
        if self.ended and self.mode == "disabled":  # skipped
            assert not (row.view or row.rewards or row.crashed) and row.terminated != row.truncated
            return
        if self.ended:
            assert not (row.rewards or row.terminated or row.truncated or row.crashed or row.final_view)
            self.begin(row, None, level)
            return
        if row.crashed:
            outcome, info = ({}, False, True), {}
            self.crash_rows += 1
        else:
            outcome, info = (self.walk.step(actions), self.walk.over, False), self.walk.info()
        assert (row.rewards, row.terminated, row.truncated) == outcome, f"{row} is not {outcome}"
        self.crashed, self.ended = row.crashed, row.terminated or row.truncated
        resets = self.ended and self.mode == "same_step"
        last = (row.final_view, row.final_info) if resets else (row.view, row.info)
        assert last == (self.walk.view(), info), f"{row} does not show {vars(self.walk)}"
        if resets:
            self.begin(row, None, level)
        else:
            assert row.final_view is None

    def after_its_step(self):
        """The rules as they stand once the pending step is through, if nothing fails."""
        walk = copy.copy(self.walk)
        if self.sent is None or (self.ended and self.mode == "disabled"):
            return walk
        if not self.ended:
            walk.step(self.sent[0])
        if self.ended or (walk.over and self.mode == "same_step"):
            walk.reset(None, self.sent[1])
        return walk

    def visible(self, walk, ended):
        """What a partial reset shows of an env that it leaves alone."""
        return {} if self.several and ended else walk.view()
