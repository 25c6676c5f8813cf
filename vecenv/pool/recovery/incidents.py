"""Turning failures and recyclings into events, each with its crash file, once their outcome is known."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from vecenv.data.text import LINE_LIMIT, plain_text
from vecenv.pool.control.processes import Processes
from vecenv.pool.facts import Facts
from vecenv.pool.members import EnvRecord
from vecenv.pool.recovery.crash_files import CrashFiles
from vecenv.pool.telemetry.event_log import KEPT_EVENTS, EventLog, OpenEvent
from vecenv.pool.telemetry.installed_files import InstalledFiles
from vecenv.pool.telemetry.stats import Counters
from vecenv.records import Event
from vecenv.transport import messages as m

HOW_TO_KEEP = (
    ". To keep them, give the env state_dict() and load_state_dict(), or use RestartPolicy.keep_attrs."
)


def lacks_effects(calls: Iterable[str]) -> str:
    names = plain_text(", ".join(map(repr, sorted(calls))), LINE_LIMIT)
    return f"lacks the effects of the call of {names}, which changed more than plain attributes"


class Incidents:
    """The logger and `vecenv top` hear of each at once."""

    def __init__(
        self,
        facts: Facts,
        processes: Processes,
        event_log: EventLog,
        counters: Counters,
        files: InstalledFiles,
    ) -> None:
        self.open_events: list[OpenEvent] = []
        self._facts = facts
        self._processes = processes
        self._event_log = event_log
        self._counters = counters
        self._files = files
        self._crash_files = CrashFiles(facts, event_log)

    def open(
        self,
        event: Event,
        culprit: EnvRecord | None,
        progress: m.Progress | None,
        stalled: float = 0.0,
        is_raised: bool = False,
        is_doubted: bool = False,
    ) -> OpenEvent:
        """Call it before the envs are taken down. One that `is_doubted` counts only if its culprit goes on."""
        facts = self._facts
        step, episode = progress or (None, None)
        seed = None if culprit is None else culprit.given_seed
        message = event.message + self._files.changes()
        unkept = {name for env in event.env_ids for name in facts.envs[env].unkept_calls}
        if unkept:
            message += f". Its next instance {lacks_effects(unkept)}"
        event = replace(
            event, message=message, run=self._event_log.run, seed=seed, episode=episode, step=step
        )
        if event.kind != "recycle" and event.env_ids:
            subject = culprit or facts.envs[event.env_ids[0]]
            event = replace(event, crash_file=self._crash_files.write(subject, event, stalled))
        opened = OpenEvent(event, culprit.index if culprit and is_doubted else None)
        self.open_events.append(opened)
        if not is_doubted:
            self._announce(event, is_raised)
        return opened

    def _announce(self, event: Event, is_raised: bool) -> None:
        self._event_log.announce(event, is_raised)
        summary = {
            "time": event.time,
            "kind": event.kind,
            "worker": event.worker,
            "message": event.message[:500],
        }
        self._processes.broadcast(m.Publish(summary))

    def settle(self) -> None:
        """Record those that wait for nothing more."""
        for opened in [one for one in self.open_events if not one.awaited]:
            self.open_events.remove(opened)
            event = opened.outcome()
            if opened.doubted is not None:
                if opened.doubted not in event.resumed:
                    self._crash_files.remove(event.crash_file)
                    continue
                self._announce(event, is_raised=False)
                self._counters.restarts += 1
                self._facts.workers[event.worker].restarts += 1
            self._counters.resumed += len(event.resumed)
            self._event_log.add(event)

    def last_opened_at(self) -> float:
        return max((opened.opened_at for opened in self.open_events), default=0.0)

    def events(self) -> list[Event]:
        """Oldest first, with those whose outcome is not yet known."""
        unfinished = [opened.outcome() for opened in self.open_events if opened.doubted is None]
        return sorted([*self._event_log.events, *unfinished], key=lambda event: event.time)[-KEPT_EVENTS:]

    def close(self) -> None:
        for env in self._facts.objects:
            env.end_resumption("the run ended first")
        for opened in self.open_events:
            opened.awaited.clear()
        self.settle()
