"""The pool in `play` and `evaluate`: envs are reset only on request, and their episodes are not counted."""

from __future__ import annotations

from collections.abc import Callable, Collection

from vecenv.pool.rollout_facts import PlayedRollout
from vecenv.pool.worker_rollouts import NO_SPIN, RolloutPool


class Evaluation:
    """Stands for one, from its beginning to its end."""

    is_dropped = False  # nobody will go on with it


class EvaluationPool(RolloutPool):
    """After one, every env needs a reset."""

    evaluation: Evaluation | None = None
    is_lent = False  # to an evaluation, and its caller has the word

    def begin_evaluation(self) -> Evaluation:
        self.check_open()
        self.end_rollout()
        self.end_evaluation()
        self.discard_results()
        self.evaluation = Evaluation()
        self.apply(self.facts.set_evaluating, True)
        return self.evaluation

    def wait_with_commands(self, rollouts: Collection[PlayedRollout], done: Callable[[], bool]) -> None:
        """Meanwhile these are brought as far as their last steps. It raises their errors, and the pool's."""

        def work() -> bool:
            self._lanes.advance_tasks(rollouts)
            return done() or any(rollout.error for rollout in rollouts)

        self._waiter.for_messages(work, spin=NO_SPIN)
        self.check_usable()
        for rollout in rollouts:
            if rollout.error is not None:
                raise rollout.error

    def begin_commands(self, rollouts: Collection[PlayedRollout]) -> None:
        self._shield.run(self._lanes.advance_tasks, rollouts)

    def drop_evaluation(self, evaluation: Evaluation, may_end: bool) -> None:
        """It waits for nothing. While envs are running, the pool's next use ends it."""
        evaluation.is_dropped = True
        if self.evaluation is not evaluation:
            return
        self.is_lent = True
        is_at_rest = self._shield.job is None and self.states.all_finished() and self._lanes.have_halted()
        if may_end and is_at_rest and not self.facts.broken:
            self.end_evaluation()

    def end_dropped_evaluation(self) -> None:
        if self.evaluation is not None and self.evaluation.is_dropped:
            self.end_evaluation()

    def end_evaluation(self) -> None:
        if self.evaluation is not None:
            self.check_open()
            self.evaluation.is_dropped = True
            self._discard_commands()
            self.apply(self.facts.set_evaluating, False)
            self.evaluation = None
        self.is_lent = False

    def refuse_if_taken(self) -> None:
        if self.is_lent and self.evaluation is not None and not self.evaluation.is_dropped:
            raise ValueError("play() is under way: finish or close its iterator, and call reset()")
        self.end_dropped_evaluation()
        super().refuse_if_taken()
