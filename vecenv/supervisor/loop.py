"""The supervisor's loop: start what is asked for, end the stale, report the dead."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from vecenv.data.text import LINE_LIMIT, TRACEBACK_LIMIT, plain_text
from vecenv.supervisor.boot import SupervisorConfig
from vecenv.supervisor.feed import Feed
from vecenv.supervisor.guard import MemoryGuard
from vecenv.supervisor.output import Terminal
from vecenv.supervisor.pipes import Pipes, open_pipe
from vecenv.supervisor.spawn import Spawner
from vecenv.supervisor.watched import OUT_OF_MEMORY, WatchedWorker
from vecenv.system import signals, trees
from vecenv.system.process import TAG, Process
from vecenv.system.trees import system
from vecenv.transport import messages as m
from vecenv.transport.stream import Stream

TICK = 0.1
_WALK_EVERY = 5  # ticks
# A longer gap means that we were suspended, most likely along with the workers.
_LONGEST_TICK = 1.0
# When the trainer is gone, envs get a moment to close; a killed tree gets a while to free its memory.
_ORPHAN_GRACE, _DYING_GRACE = 0.5, 5.0


class Supervisor:
    """Watches the workers of one pool on one machine."""

    def __init__(self, config: SupervisorConfig, control: socket.socket, parents: list[Process]) -> None:
        """It stops when any of `parents` dies."""
        self._config, self._parents, self._pid = config, parents, os.getpid()
        self._control = Stream(control, blocking=False, takes_fds=system.FORKS)
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ, self._read_control)
        self._spawner = Spawner(config.worker_main)
        self._guard = MemoryGuard(config.memory, self._control.send, self._show_life)
        self._terminals = [Terminal(1), Terminal(2)]
        self._pipes = Pipes(self._selector)
        self._feed = Feed(config, self._selector)
        self._workers: dict[int, WatchedWorker] = {}
        self._unowned: set[tuple[int, float | None]] = set()  # orphans of no known worker; they end with us
        self._clock = 0.0  # seconds of watching, without suspensions
        self._ticks = 0
        self._ticked_at = self._pinged_at = self._spoke_at = time.monotonic()
        self._stop_at = self._stop_busy_at = math.inf
        self._stopping = False
        self._weights = contextlib.ExitStack()
        self._oom_kills, self._oom_at = system.oom_kills(), -math.inf
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Launch: self._launch,
            m.Assigned: self._assigned,
            m.Ping: self._ping,
            m.Survey: self._survey,
            m.Settle: self._settle,
            m.Rebuilt: self._rebuilt,
            m.Inspect: self._inspect,
            m.Store: self._store,
            m.Publish: lambda message: self._feed.add_event(message.event),
            m.Stop: lambda message: self._stop(message.grace, message.busy_timeout),
        }

    def run(self) -> None:
        self._listen_for_signals()
        try:
            while not (self._stopping and not self._workers):
                hurry = self._control.backlog or any(terminal.backlog for terminal in self._terminals)
                hurry = hurry or any(not worker.watched for worker in self._workers.values())
                timeout = 0.005 if hurry else max(0.0, self._ticked_at + TICK - time.monotonic())
                for key, _ in self._selector.select(timeout):
                    key.data()
                self._pipes.poll()
                self._control.flush()
                for terminal in self._terminals:
                    terminal.flush()
                self._reap()
                if time.monotonic() >= self._ticked_at + TICK:
                    self._tick()
        finally:
            self._feed.close()
            self._weights.close()
            trees.end(trees.walk(system.children(os.getpid())))
            self._spawner.reap()
            for terminal in self._terminals:
                terminal.finish()

    def _listen_for_signals(self) -> None:
        self._alarm = socket.socketpair()
        for end in self._alarm:
            end.setblocking(False)
        signal.set_wakeup_fd(self._alarm[1].fileno(), warn_on_full_buffer=False)
        self._selector.register(self._alarm[0], selectors.EVENT_READ, lambda: self._alarm[0].recv(4096))
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        signals.catch(self._count_job_signal)

    def _count_job_signal(self, *_: Any) -> None:
        for worker in list(self._workers.values()) if os.getpid() == self._pid else ():
            worker.count_job_signal()

    def _read_control(self) -> None:
        try:
            messages = self._control.read()
        except BlockingIOError:
            return
        except EOFError:
            self._selector.unregister(self._control.sock)
            self._stop(_ORPHAN_GRACE, 0.0)
            return
        for message in messages:
            self._handlers[type(message)](message)

    def _show_life(self) -> None:
        if (now := time.monotonic()) - self._spoke_at > 1.0:
            self._spoke_at = now
            self._control.send(m.Pong())

    def _launch(self, order: m.Launch) -> None:
        connection = order.address or self._control.fds.popleft()
        worker = WatchedWorker(order)
        pipes = [open_pipe(), open_pipe()]
        env_vars = {**order.env_vars, TAG: f"{self._config.pool}:{order.launch}:"}
        try:
            worker.pid = self._spawner.spawn(
                env_vars, worker.heartbeat_path, connection, [end for _, end in pipes]
            )
        except OSError as error:
            for end, _ in pipes:
                os.close(end)
            worker.close()
            reason = f"its worker could not be started: {error}"
            self._control.send(m.Exited(order.launch, "exit", reason, phase=int(m.Phase.BUILD)))
            return
        finally:
            for fd in [end for _, end in pipes] + ([connection] if isinstance(connection, int) else []):
                os.close(fd)
        self._workers[order.launch] = worker
        self._feed.launched(order.worker)
        self._open_log(worker)
        for (end, _), terminal in zip(pipes, self._terminals):
            self._pipes.watch(end, order.launch, functools.partial(worker.printed, terminal))
        self._control.send(m.Started(order.launch, worker.pid))

    def _open_log(self, worker: WatchedWorker) -> None:
        if self._config.logs is not None:
            worker.log = self._config.logs.of(worker.order.worker)

    def _tell_usage(self, sizes: Iterable[tuple[WatchedWorker, int]]) -> None:
        """For the run's record. Without one, `sizes` is not even read."""
        if self._config.logs is not None:
            self._control.send(m.Usage({one.order.launch: (size, one.meter.baseline) for one, size in sizes}))

    def _last_output(self, worker: WatchedWorker) -> str:
        self._pipes.drain(worker.order.launch)
        return str(worker.tail)

    def _watched(self) -> list[WatchedWorker]:
        return [worker for worker in self._workers.values() if worker.watched]

    def _assigned(self, message: m.Assigned) -> None:
        if (worker := self._workers.get(message.launch)) is not None:
            if worker.is_spare:
                self._feed.launched(message.worker)
            worker.order = worker.order._replace(worker=message.worker, env_ids=message.env_ids)
            self._open_log(worker)

    def _ping(self, ping: m.Ping) -> None:
        now, awaited = time.monotonic(), set(ping.awaited)
        elapsed, self._pinged_at = min(now - self._pinged_at, _LONGEST_TICK), now
        for worker in self._watched():
            worker.await_reply(worker.order.launch in awaited, elapsed)
        self._spoke_at = now
        self._control.send(m.Pong())
        self._tell_usage((worker, self._guard.estimate(worker, now)) for worker in self._watched())

    def _survey(self, survey: m.Survey) -> None:
        self._assign_orphans()
        everyone, asked = self._watched(), set(survey.launches)
        workers = [worker for worker in everyone if worker.order.launch in asked]
        answer = self._guard.survey(workers, everyone, time.monotonic())
        self._tell_usage((worker, worker.meter.size) for worker in workers)
        self._control.send(answer)

    def _settle(self, settle: m.Settle) -> None:
        worker = self._workers.get(settle.launch)
        if worker is not None and worker.watched:
            self._assign_orphans()
            self._guard.settle(worker, time.monotonic())
            worker.child_deaths.settle()
        self._control.send(m.Inspected())

    def _rebuilt(self, rebuilt: m.Rebuilt) -> None:
        if (worker := self._workers.get(rebuilt.launch)) is not None:
            worker.walk()
            worker.child_deaths.forget_all_but(worker.below)

    def _inspect(self, inspect: m.Inspect) -> None:
        worker = self._workers.get(inspect.launch)
        if worker is None:
            self._control.send(m.Inspected())
            return
        # A simulator's socket closes a moment before it is seen to be dead.
        for _ in range(10 if inspect.wait else 1):
            self._reap_children()
            worker.walk()
            if (
                (dead := worker.child_deaths.recent()) is not None
                or len(worker.pids) == 1
                or not inspect.wait
            ):
                break
            time.sleep(0.02)
        dead_child = (
            None if dead is None else str(dead) + OUT_OF_MEMORY * self._killed_for_memory(dead.exit_code)
        )
        self._control.send(m.Inspected(self._last_output(worker), dead_child))

    def _store(self, store: m.Store) -> None:
        self._weights.close()
        file, path = system.scratch_file()
        self._weights.callback(system.discard_scratch, path)
        self._weights.callback(file.close)
        with open(file.fileno(), "wb", closefd=False) as whole_writes:
            whole_writes.write(store.data)
        self._control.send(m.Stored(path))

    def _stop(self, grace: float | None, busy_timeout: float | None) -> None:
        now, self._stopping = time.monotonic(), True
        self._stop_at = min(self._stop_at, math.inf if grace is None else now + grace)
        self._stop_busy_at = min(
            self._stop_busy_at, math.inf if busy_timeout is None else now + max(busy_timeout, TICK)
        )

    def _tick(self) -> None:
        now = time.monotonic()
        elapsed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK), now
        self._clock += elapsed
        self._ticks += 1
        if not all(map(trees.may_be_alive, self._parents)):
            self._stop(_ORPHAN_GRACE, 0.0)
        walking = self._ticks % _WALK_EVERY == 0
        if walking:
            self._assign_orphans()
        for worker in self._watched():
            self._show_life()
            worker.read_heartbeat(elapsed)
            self._guard.follow_policy(worker, now)
            if walking:
                worker.walk()
            if worker.stalled and (grace := self._config.timeouts.dead_simulator) is not None:
                worker.check_simulator(self._clock, grace)
            if worker.stalled and worker.watched:
                worker.check_deadline(self._config.timeouts)
            busy = worker.reading.phase not in (m.Phase.IDLE, m.Phase.CLOSE) if self._stopping else False
            late = now >= self._stop_at or (busy and (now >= self._stop_busy_at or worker.is_spare))
            if worker.watched and late:
                worker.kill("exit", "the pool was closed")
            if not worker.watched and (worker.reading.phase == m.Phase.CLOSE or now >= self._stop_at):
                text = (
                    f"Worker {worker.order.worker} was killed before its envs and their threads had finished "
                    "closing. If they need longer, pass timeouts=vecenv.Timeouts(close=...)."
                )
                self._control.send(m.Warned(text))
        watched = self._watched()
        if not self._stopping:
            self._guard.check(watched, len(watched) < len(self._workers), now)
        self._feed.publish(watched, now)

    def _assign_orphans(self, suspects: list[WatchedWorker] | None = None) -> None:
        """Find the worker behind each orphan that we have adopted. With no other sign, it is a suspect's."""
        if not system.FORKS:
            return
        workers = list(self._workers.values())
        known = {self._feed.pid}.union(*({worker.pid, *worker.orphans} for worker in workers))
        for pid in system.children(os.getpid()):
            if pid in known or (process := system.look(pid)) is None:
                continue
            tag = system.tag_of(pid) or ""
            owners = [
                worker
                for worker in workers
                if process.group == worker.pid
                or tag.startswith(f"{self._config.pool}:{worker.order.launch}:")
                or any(process.key == seen.key for seen in worker.below)
            ]
            if not owners and process.key not in self._unowned:
                owners = suspects or []
            if owners:
                owners[0].orphans.add(pid)
            else:
                self._unowned.add(process.key)

    def _killed_for_memory(self, exit_code: int | None) -> bool:
        if exit_code not in (-9, None):
            return False
        if (kills := system.oom_kills()) != self._oom_kills:
            self._oom_kills, self._oom_at = kills, time.monotonic()
        return time.monotonic() - self._oom_at < 5.0

    def _reap_children(self) -> None:
        for pid, code in self._spawner.reap():
            self._feed.reaped(pid)
            self._unowned = {key for key in self._unowned if key[0] != pid}
            for worker in self._workers.values():
                if worker.pid == pid and worker.died_at is None:
                    worker.died(code, self._killed_for_memory(code), time.monotonic())
                    if not system.FORKS:
                        worker.below += trees.tagged(f"{self._config.pool}:{worker.order.launch}:")
                elif pid in worker.orphans or any(process.pid == pid for process in worker.below):
                    worker.orphans.discard(pid)
                    worker.read_heartbeat(0.0)
                    worker.child_deaths.collected(pid, code, worker.reading.command)

    def _reap(self) -> None:
        """Report a dead worker only once its whole tree is gone, so that its successor finds the room."""
        self._reap_children()
        dead = [worker for worker in self._workers.values() if worker.died_at is not None]
        if dead:
            self._assign_orphans(dead)
        for worker in dead:
            assert worker.report is not None and worker.died_at is not None
            worker.kill_tree()
            gone = not worker.orphans and len(worker.pids) == 1
            if gone or time.monotonic() > worker.died_at + _DYING_GRACE:
                report = worker.report._replace(log_tail=self._last_output(worker))
                if report.kind == "simulator_exit" and self._killed_for_memory(report.exit_code):
                    report = report._replace(reason=report.reason + OUT_OF_MEMORY)
                self._pipes.close(worker.order.launch)
                worker.close()
                del self._workers[worker.order.launch]
                # While stopping, the trainer must learn that we are gone, not ask us for a successor.
                if not self._stopping:
                    self._tell_usage([(worker, worker.meter.size)])  # which may be why it was replaced
                    self._control.send(_as_plain_text(report))


def _as_plain_text(report: m.Exited) -> m.Exited:
    return report._replace(
        reason=plain_text(report.reason, LINE_LIMIT),
        stack=report.stack and plain_text(report.stack, TRACEBACK_LIMIT),
        log_tail=plain_text(report.log_tail, TRACEBACK_LIMIT),
    )
