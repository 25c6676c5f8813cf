"""What the public classes ask of the engine. This runs in the caller's thread, and may be interrupted anywhere.

    send ──> commands in memory ──────────────> workers ──> commits in memory ──> receive
      └────> control ──> messages ────────────────┴───────> messages ──> control ──┘

The upper way is a few array operations. The lower one runs behind the shield.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn, TypeVar

import numpy as np

from vecenv.data.pickling import Pickled
from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.errors import EnvError, ErrorPhase, Unreadable, blamed
from vecenv.pool.batch import Batch
from vecenv.pool.control.pending_call import PendingCall
from vecenv.pool.evaluations import EvaluationPool
from vecenv.pool.members import NEVER, ResetRequest
from vecenv.pool.recovery.failures import name_envs
from vecenv.pool.states import ActionWriter, Instance, Selection, State
from vecenv.transport.messages import Progress
from vecenv.transport.queues import REORDERS, fence, give_way

Result = TypeVar("Result")
_REFUSALS = {
    State.UNRESET: "cannot be stepped yet: call reset() first",
    State.ENDED: "finished, and autoreset is disabled: call reset(options={'reset_mask': mask}) first",
}
_STILL_PENDING = (
    "cannot be sent more work before recv() has returned the last result. After an interrupt or an error, "
    "call reset()"
)
_NOTHING_PENDING = "no env is running: call send() or async_reset() before recv()"


class Pool(EvaluationPool):
    """Sends, receives, resets and calls, for envs of any kind."""

    # Sending

    def send(
        self, selection: Selection, write: ActionWriter, actions: Any, parts: np.ndarray | None = None
    ) -> None:
        """Step these envs, with the action columns that `write` fills and names."""
        plain = (
            None
            if self._shield.job or self._errors or self.rollout or self.is_lent
            else self.states.plan_plain_send(selection)
        )
        if plain is None:
            self.check_sendable(selection)
        if not selection.count:
            return
        columns = write(actions, self.rows.buffers.actions, selection)
        now = perf_counter()
        count = selection.count
        if plain and columns in self._memory_formats:
            self.states.send(plain, self._memory_formats[columns], now, parts)
            if 1 in self._queues.asleep.tobytes():
                self._commands.wake(selection)
        else:
            count = self.apply(self._commands.send_steps, selection, columns, parts)
        self.counters.steps += count
        self.uses += 1
        self._sent_at.append(now)
        # These are for now, while the workers are busy.
        if now >= self._waiter.look_at:
            self._waiter.look(now, self.counters.steps)
        if self._journal.room < 0:
            self._shield.run(self._journal.tidy)

    def check_sendable(self, selection: Selection) -> None:
        self.check_usable()
        self.refuse_if_taken()
        if self.states.plan_plain_send(selection):
            return
        allowed = [State.IDLE]
        # A multi-agent pool skips envs that have finished.
        if self.settings.agents is not None:
            allowed.append(State.ENDED)
        refused: dict[str, list[int]] = {}
        for env in sorted(selection.env_ids):
            state = State(self.states.of_env[env])
            if state not in allowed:
                refused.setdefault(_REFUSALS.get(state, _STILL_PENDING), []).append(env)
        for problem in (_REFUSALS[State.UNRESET], _STILL_PENDING, _REFUSALS[State.ENDED]):
            if problem in refused:
                raise ValueError(f"{name_envs(refused[problem])} {problem}")

    # Receiving

    def receive(
        self,
        build: Callable[[Batch], Result],
        batch_size: int | None = None,
        timeout: float | None = None,
        or_more: bool = False,
    ) -> Result:
        """What `build` makes of the first `batch_size` envs to finish, or of all that are pending."""
        states = self.states
        if self._shield.job is not None or self._errors or self.rollout or self.is_lent:
            self.check_usable()
            self.refuse_if_taken()
        if batch_size is None:
            if not self.wait(states.all_finished, timeout):
                self._give_up(None, timeout)
            return self.take(None, build)
        units = self.units
        pending = states.count_pending()
        if batch_size > pending:
            raise ValueError(
                f"{'min_size' if or_more else 'batch_size'} is {batch_size}, but only {pending} envs are running"
                if pending
                else _NOTHING_PENDING
            )
        count = None if or_more else units.in_a_batch_of(batch_size)
        spare = (pending - batch_size) // units.size
        if not self.wait(lambda: states.count_running(units.leaders) <= spare, timeout):
            self._give_up(batch_size, timeout)
        return self.take(states.select(units.env_ids(states.oldest_finished(count, units.leaders))), build)

    def wait(self, done: Callable[[], bool], timeout: float | None) -> bool:
        """Whether `done`, which looks at running steps, came to hold in time."""
        if self._waiter.yields_first:
            give_way()
        in_time = done() or self._waiter.for_steps(
            done, NEVER if timeout is None else perf_counter() + timeout
        )
        if self._errors:
            self.check_usable()
        return in_time

    def take(
        self, selection: Selection | None, build: Callable[[Batch], Result], of_reset: Batch | None = None
    ) -> Result:
        """Receive these envs, or all that are pending. They count as received once their result is built.

        They have finished. `of_reset` has the rows to build from, if those are not just theirs.
        """
        if REORDERS:
            fence()
        change = self.states.plan_receive(selection)
        batch = of_reset
        if batch is None:
            if not change.selection.count:
                raise ValueError(_NOTHING_PENDING)
            batch = change.batch or Batch(self.rows, change)
            batch.read()
        try:
            result = build(batch)
        except Unreadable as error:
            self._refuse_unreadable(batch, error, "reset" if of_reset else "step")
        if self._journal.is_on or batch.payloads:
            self._journal.note(change, batch.payloads)
        self.states.receive(change, batch.ended if self._manual and not self.facts.evaluating else b"")
        self.uses += 1
        endings = self._take_payloads(batch) if batch.payloads else {}
        if batch.ended and not self.facts.evaluating and not self.rollout:
            self.episodes.add(batch.selection.array, batch.outcome_type, batch.outcomes, endings)
        if self.rows.sent_payloads:
            self.rows.forget_payloads(change.selection.env_ids, but=batch.payloads)
        return result

    def _take_payloads(self, batch: Batch) -> dict[int, Any]:
        """Returns what is known of the episodes that ended, by env."""
        endings: dict[int, Any] = {}
        for payload in batch.payloads.values():
            endings.update(payload.get("endings", ()))
            if "episodes" in payload:
                self.episodes.add_agents_episodes(payload["episodes"])
            payload.clear()  # it may be large, and the batch is kept
        return endings

    def reread(self, selection: Selection, build: Callable[[Batch], Result]) -> Result:
        """What `build` makes of the rows that these envs have last delivered."""
        batch = Batch(self.rows, self.states.as_they_stand(selection))
        batch.read()
        try:
            return build(batch)
        except Unreadable as error:
            self._refuse_unreadable(batch, error, "step")

    def _give_up(self, wanted: int | None, timeout: float | None) -> NoReturn:
        self.check_usable()
        pending = self.states.count_pending()
        finished = pending - self.states.count_running()
        raise TimeoutError(f"only {finished} of {wanted or pending} envs had finished after {timeout:g} s")

    def _refuse_unreadable(self, batch: Batch, error: Unreadable, phase: ErrorPhase) -> NoReturn:
        """Only the envs at fault lose their results."""
        for env, found in batch.find_unreadable().items():
            text = (
                f"Env {env} gave a value that cannot be used: {plain_text(str(found), LINE_LIMIT)}. Correct the "
                "env and reset it; recv() gives the other envs' results."
            )
            peers = self.units.peers(env)
            refusal = blamed(EnvError(text), peers, phase, found.__cause__)
            call = PendingCall.of("progress", [peers.start], self.units)
            progress = self.ask_survivors(call, self.calls.ask_without_waiting_for_restarts).get(peers.start)
            self.apply(self._restarts.record_error, refusal, progress and Progress(*progress))
            self.apply(self.facts.fail, peers, refusal)
        self.check_usable()
        raise EnvError(
            f"{plain_text(str(error), LINE_LIMIT)}. Correct the env, and call reset()."
        ) from error.__cause__

    # Resetting

    @property
    def was_reset(self) -> bool:
        return self.counters.began is not None

    def begin_reset(
        self, requests: dict[int, ResetRequest], prepare: Callable[[], None] | None = None
    ) -> None:
        """Start these resets, in place of whatever those envs were doing. `prepare` runs just before, shielded."""
        self.check_open()
        self.end_rollout()
        self.end_evaluation()
        unseen = [index for index, env in enumerate(self.facts.envs) if not env.ran and index not in requests]
        if unseen:
            raise ValueError(f"{name_envs(unseen)} must be in reset_mask: there is no earlier observation")
        self.begin_own_reset(requests, prepare)

    def begin_own_reset(
        self, requests: dict[int, ResetRequest], prepare: Callable[[], None] | None = None
    ) -> None:
        """One that may be part of an evaluation."""
        self.uses += 1
        self.episodes.unwatch()
        self._record.raised(None)
        while not self._waiter.for_messages(lambda: self._try_resets(requests, prepare), despite_errors=True):
            self.check_open()

    def _try_resets(self, requests: dict[int, ResetRequest], prepare: Callable[[], None] | None) -> bool:
        """Queue the resets, unless a worker is still at work on one of those envs."""
        states = self.states
        if any(map(self.facts.is_at_work, requests)):
            return False
        self._reconciler.pump()
        if self.facts.broken or any(map(self.facts.is_at_work, requests)):
            return False
        self.counters.began = self.counters.began or perf_counter()
        finished = [env for env in requests if states.is_pending(env) and not states.is_running(env)]
        if finished:
            self.take(states.select(finished), lambda batch: None)
        if self._journal.room < 0:
            self._journal.tidy()
        if prepare is not None:
            prepare()
        self._reconciler.apply(self.facts.request_resets, requests)
        return True

    def end_reset(
        self, build: Callable[[Batch], Result], env_ids: list[int], timeout: float | None
    ) -> Result:
        """What `build` makes of every env's latest row. The results of envs that were not reset stay."""
        states = self.states
        self.check_usable()
        deadline = NEVER if timeout is None else perf_counter() + timeout
        if not self._waiter.for_messages(states.all_finished, deadline) or self._errors:
            self._give_up(None, timeout)
        fence()
        were_reset = {env for env in env_ids if states.is_pending(env)}
        if len(were_reset) < states.count_pending():
            Batch(self.rows, states.plan_receive(None)).read()  # which puts their objects in the buffers
        batch = Batch(self.rows, states.as_they_stand(states.everyone))
        batch.read(only=were_reset)
        return self.take(states.select(sorted(were_reset)), build, batch)

    def options_of(self, env: int) -> dict[str, Any]:
        options = self.facts.envs[env].options
        return {} if options is None else options.open()

    def set_options(self, options: dict[int, Pickled | None]) -> None:
        self.check_open()
        self.finish_rollout()
        self.apply(self.facts.set_options, options)

    def discard_results(self) -> None:
        """Wait for all that is running, and then leave every env in need of a reset."""
        states = self.states
        while not self._waiter.for_messages(states.all_finished, despite_errors=True):
            self.check_open()
        if states.count_pending():
            self.take(None, lambda batch: None)
        self.apply(self.facts.withdraw_all)

    # Calls

    def begin_call(self, call: PendingCall) -> None:
        self.check_open()
        self._shield.run(self.calls.ask, call)

    def finish_call(self, call: PendingCall, timeout: float | None = None) -> tuple[Any, ...]:
        self.end_dropped_evaluation()
        self.check_usable()
        self.finish_rollout()
        deadline = NEVER if timeout is None else perf_counter() + timeout
        in_time = self._waiter.for_messages(lambda: self.calls.ask(call), deadline)
        if len(call.results) == len(call.arguments):
            return call.values()
        self.check_usable()
        if not in_time:
            raise TimeoutError(f"{call.name} had not returned in every env after {timeout:g} s")
        lost = sorted(env for env in call.unasked if self.states.instances[env] == Instance.ABANDONED)
        raise ValueError(f"{name_envs(lost)} failed for good: call reset() first")

    def ask_survivors(self, call: PendingCall, ask: Callable[[PendingCall], bool]) -> dict[int, Any]:
        """The values by env. An error that comes up meanwhile is left for the pool's next use."""
        while not self._waiter.for_messages(lambda: ask(call), despite_errors=True):
            self.check_usable()
        self.check_open()
        return call.values_of_survivors()
