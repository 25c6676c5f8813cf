"""Deciding which envs go on with their episodes after a failure, and following each until it has or has not."""

from __future__ import annotations

from collections.abc import Iterable

from vecenv.data.recordings import Recording
from vecenv.pool.facts import Facts
from vecenv.pool.members import EnvRecord, ReplayStage, Resumption
from vecenv.pool.recovery.failures import Failure
from vecenv.pool.recovery.incidents import HOW_TO_KEEP, lacks_effects
from vecenv.pool.recovery.journal import NO_EPISODE
from vecenv.pool.states import Instance, State
from vecenv.pool.telemetry.event_log import EventLog, OpenEvent
from vecenv.transport.messages import Phase

_MOST_DIFFERENCES = 3  # in a row
_MOST_KILLS = 2  # in one recovery, which may have come from outside
IN_AN_EPISODE = Phase.STEP, Phase.RESET, Phase.FIRST_RESET
_AT_WORK = ReplayStage.PLAYING, ReplayStage.RETAKING
OUTGREW = "it outgrew its memory"


class Replays:
    """An env that is to go on has a `Resumption`. One that is not gets a new seed, and `reconcile` gives it a crash row."""

    def __init__(self, facts: Facts, event_log: EventLog) -> None:
        self._facts = facts
        self._states = facts.states
        self._event_log = event_log

    def refusal(self, env: EnvRecord, recording: Recording | str | None = None) -> str | None:
        """Why this env cannot be replayed, whatever has happened to it."""
        settings = self._facts.settings
        limit = settings.timeouts.replay
        description = self._facts.descriptions.of_env.get(env.index)
        if not settings.restart.replay:
            return "replay is off"
        if description is None or not description.replayable:
            return "this kind of env is not replayed"
        if env.differences >= _MOST_DIFFERENCES:
            return "its earlier replays have differed"
        if not isinstance(recording, Recording):
            return recording
        if limit is not None and recording.seconds > limit:
            return f"its replay would take {recording.seconds:.3g} s, and the timeout is {limit:g} s"
        return None

    def take_down(self, envs: list[EnvRecord], failure: Failure | None, events: list[OpenEvent]) -> None:
        """Each of these instances goes, and its env goes on or not. With no `failure`, that is no fault of theirs."""
        facts = self._facts
        live = [env for env in envs if self._states.instances[env.index] == Instance.LIVE]
        playing = [env for env in live if env.resumption is None and not facts.is_loaded]
        recordings: dict[int, Recording | str] = dict.fromkeys([env.index for env in playing], NO_EPISODE)
        wanted = [env.index for env in playing if self.refusal(env) is None]
        if wanted:
            recordings.update(facts.journal.recordings(wanted))
        for env in envs:
            env.restarts += 1
            self.mark_down(env)
            recording = env.resumption.recording if env.resumption else recordings.get(env.index)
            if recording is None:
                self._follow_unused(env, failure)
                reason: str | None = NO_EPISODE
            elif (reason := self.refusal(env, recording) or self._would_recur(env, failure)) is not None:
                self.give_up(env, reason)
            else:
                assert isinstance(recording, Recording)
                self._begin(env, recording, failure, events)
                continue
            for event in events:
                event.conclude(env.index, reason)

    def mark_down(self, env: EnvRecord) -> None:
        if self._states.instances[env.index] != Instance.ABANDONED:
            self._states.move_instance(env.env_ids, Instance.DOWN)
        for name in env.unkept_calls:
            self._event_log.warn_once(f"A rebuilt env {lacks_effects([name])}{HOW_TO_KEEP}")

    def _would_recur(self, env: EnvRecord, failure: Failure | None) -> str | None:
        """Among neighbours, only a replay can show which env has taken the memory."""
        if failure is None:
            return None
        worker = self._facts.workers[env.worker]
        if failure.kind == "timeout" and failure.culprit == env.index:
            return "it hung"
        if failure.is_of_memory and len(worker.envs) == 1:
            return OUTGREW
        has_played = env.resumption is not None and env.resumption.stage in _AT_WORK
        if has_played and failure.culprit is None and worker.budget.is_almost_spent:
            return "its worker kept failing after its replays"  # and a new episode may yet save the run
        return None

    def _follow_unused(self, env: EnvRecord, failure: Failure | None) -> None:
        """It has given no row. Its successor has the same seed, unless that may be what it has failed on."""
        is_suspect = failure is not None and failure.culprit in (None, env.index)
        if failure is not None and is_suspect:
            is_suspect = env.was_killed_unused or not failure.may_be_from_outside
            env.was_killed_unused = True
        if is_suspect or self.refusal(env) is not None:
            env.reseed()

    def _begin(
        self, env: EnvRecord, recording: Recording, failure: Failure | None, events: list[OpenEvent]
    ) -> None:
        resumption = env.resumption = env.resumption or Resumption(recording)
        resumption.stage = ReplayStage.UNBUILT
        for event in events:
            event.awaited.add(env.index)
            if event not in resumption.events:
                resumption.events.append(event)
        if failure is None:
            return
        resumption.weighs = resumption.weighs or failure.is_of_memory
        resumption.has_new_process = resumption.has_new_process or failure.fault is None
        if failure.culprit == env.index and failure.phase in IN_AN_EPISODE:
            resumption.was_at_fault = True

    def has_recurred(self, env: EnvRecord, failure: Failure) -> bool:
        """Whether this failure of the env's is in its replay, or is its second in the step that it had lost."""
        resumption = env.resumption
        if resumption is None or failure.kind == "lost" or not failure.blames(env.index):
            return False
        if failure.phase in (Phase.IDLE, Phase.BUILD, Phase.CLOSE) or failure.culprit is None:
            return False
        if resumption.stage is ReplayStage.RETAKING:
            return resumption.was_at_fault
        return resumption.stage is ReplayStage.PLAYING

    def gets_another_try(self, env: EnvRecord, failure: Failure) -> bool:
        """After a failure that `has_recurred`. A second kill may be chance."""
        assert env.resumption is not None
        env.resumption.kills += 1
        return failure.may_be_from_outside and env.resumption.kills <= _MOST_KILLS

    def note_difference(self, env: EnvRecord, problem: str) -> None:
        env.differences += 1
        env.first_difference = env.first_difference or problem
        if env.differences == _MOST_DIFFERENCES:
            self._event_log.warn(
                f"Env {env.index} is not deterministic, so its episodes are no longer replayed, and a failure "
                f"gives it a crash row. Of {_MOST_DIFFERENCES} replays in a row, the first {env.first_difference}."
            )

    def give_up(self, env: EnvRecord, reason: str) -> None:
        """Its next instance begins a new episode."""
        resumption = env.resumption
        self._facts.journal.lose(env.index, NO_EPISODE)
        if resumption is not None and resumption.is_of_checkpoint:
            self._event_log.warn_once(f"Env {env.index} begins a new episode, since {reason}.", reason)
        else:
            env.reseed()
        env.end_resumption(reason)

    def review(self, envs: Iterable[EnvRecord]) -> None:
        """Close the cases of those that have taken their lost steps, or are out of use."""
        states = self._states
        for env in envs:
            if env.resumption is None:
                continue
            is_retaking = env.resumption.stage is ReplayStage.RETAKING
            if is_retaking and states.of_env[env.index] == State.UNRESET and env.index in self._facts.errors:
                env.end_resumption("it failed again")
            elif is_retaking and not states.is_running(env.index):
                env.end_resumption(None)
            elif states.instances[env.index] == Instance.ABANDONED:
                self.give_up(env, "the pool has given up on it")
