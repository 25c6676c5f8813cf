"""One env's life inside a worker: built, reset, and removed with all that it started."""

from __future__ import annotations

import errno
import functools
import inspect
import pickle
import traceback
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from vecenv import adapters
from vecenv.adapters.base import EPISODES, STEPS
from vecenv.adapters.row_writer import RowWriter
from vecenv.data.pickling import Pickled
from vecenv.data.recordings import TASK_ATTRIBUTES, EpisodeStart
from vecenv.data.snapshots import CARRIED, SavedState
from vecenv.errors import BadData, BadEnv, MustRebuild
from vecenv.guest.generators import GlobalGenerators
from vecenv.guest.monitor_files import sparing_monitor_files
from vecenv.guest.resident import Resident
from vecenv.transport.messages import BuildRequest, Setup
from vecenv.worker import async_envs, surroundings
from vecenv.worker.children import ChildProcesses
from vecenv.worker.context import UNCLAIMED, WorkerContext
from vecenv.worker.kept_state import KeptState
from vecenv.worker.sharing import library_for_one_env
from vecenv.worker.starts import StartBudget, StartKeeper
from vecenv.worker.task_attributes import TaskAttributes


class EnvRunner:
    """One instance of an env, with its seeds, its kept state and its processes."""

    adapter: adapters.Adapter

    def __init__(
        self,
        index: int,
        request: BuildRequest,
        setup: Setup,
        progress: memoryview,
        generators: GlobalGenerators,
        start_budget: StartBudget,
        own_process: bool,
    ) -> None:
        self.index = index
        self.progress = progress
        self._ctx: WorkerContext | None = None
        if request.factory.takes_ctx:
            log_dir = None if setup.log_dir is None else Path(setup.log_dir)
            self._ctx = WorkerContext(
                index, request.ctx_seed, UNCLAIMED, request.restarts, log_dir, setup.run
            )
        self.resident = Resident(generators, surroundings.sources, request.ctx_seed, self._ctx)
        self.state = KeptState(self.resident, setup.keep_attrs, setup.keep_state)
        self.starts = StartKeeper(self.state, start_budget)
        self.start: tuple[Any, ...] | None = None  # what came before its latest reset, until a row takes that
        self.was_reset = False
        self.playing = False  # it has begun an episode that the trainer knows of
        self.unchanged = False  # no attribute, option or method has come between its latest reset and now
        self.has_begun = False  # a reset, which may have failed
        self._request = request
        self._setup = setup
        self._generators = generators
        self._ctx_seed = request.ctx_seed
        self._next_seed = request.first_seed  # for a reset that brings none
        self._has_seed = request.first_seed is not None  # else its `ctx.seed` is by chance
        self._env: Any = None
        self._wait: async_envs.Wait | None = None  # if it is async
        self.children = ChildProcesses(own_process)
        self.task_attributes = TaskAttributes()
        progress[STEPS] = progress[EPISODES] = 0

    def build(self, writer: RowWriter, find_awaiter: Callable[[], Any], may_move: bool) -> None:
        request = self._request
        setup = self._setup
        surroundings.start_timeout = setup.timeouts.start
        surroundings.appends = request.appends
        self._generators.enter_with_all(self.resident.streams)
        before = self.children.look()
        try:
            with sparing_monitor_files(request.appends):
                count = writer.rows_each if setup.batched else None
                self._env = request.factory.build(self._ctx, count, request.task_kwargs)
                self._make_plain(find_awaiter)
                for wrapper in request.factory.wrappers.open():
                    self._env = adapters.wrap(self._env, wrapper)
                    self._make_plain(find_awaiter)
            self.adapter = adapters.adapt(self._env, self.index, writer, self.progress, setup)
        except OSError as error:
            if error.errno != errno.EMFILE or request.restarts:
                raise
            raise BadEnv(f"{error}. Raise the limit with `ulimit -n`, or raise num_workers") from error
        finally:
            self.children.adopt(before)
        self.state.attach(self._env)
        self.state.find_attributes(required=False)
        if self.is_recorded or may_move:
            self.starts.switch_on()

    def _make_plain(self, find_awaiter: Callable[[], Any]) -> None:
        if async_envs.is_async(self._env):
            self._wait = functools.partial(find_awaiter().wait, self)
            async_envs.make_plain(self._env, self._wait)

    @property
    def is_recorded(self) -> bool:
        """For replays, or for crash files."""
        setup = self._setup
        is_replayed = setup.replay and self.adapter.description.replayable
        return not setup.batched and (is_replayed or setup.log_dir is not None)

    @property
    def is_for_task(self) -> bool:
        """It was built with a task's kwargs, so nothing of it is kept."""
        return self._request.task_kwargs is not None

    def enter(self) -> None:
        self._generators.enter(self.resident.streams)

    def run_slice(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """An async env's code, up to its next await. Other envs run in between, so each slice is watched apart."""
        self._generators.enter(self.resident.streams)
        if self.was_reset and not self.children.pids:
            return method(*arguments)
        before = self.children.look()
        try:
            return method(*arguments)
        finally:
            self.children.adopt(before)

    def take_over(self, index: int, request: BuildRequest) -> None:
        """For a spare, which has been built and reset."""
        self.index = self.adapter.index = index
        self._request, self._next_seed = request, request.first_seed
        self.was_reset = self.unchanged = self.adapter.keeps_spares_episode
        self._update_context(index=index, seed=request.ctx_seed)
        self._seed_globals(request.ctx_seed)
        self.starts.force()
        self.adapter.writer.declare(index, self.adapter.description)

    def has_read(self, field: str) -> bool:
        """Of its `ctx`."""
        return any(field in resident.context_fields_read() for resident in self.state.residents.values())

    def _update_context(self, **fields: int) -> None:
        self._ctx_seed = fields["seed"]
        for resident in self.state.residents.values():
            resident.update_context(fields)

    def _seed_globals(self, seed: int) -> None:
        self._has_seed = True
        for resident in self.state.residents.values():
            resident.seed_globals(seed)

    def restore(self, kept: SavedState) -> None:
        self._generators.enter_with_all(self.resident.streams)
        for name, value in kept.attributes.items():
            if name not in kept.newer:
                self.adapter.set_attr(name, value.open())
        self.state.load(kept.snapshot)
        for name, value in kept.attributes.items():
            if name in kept.newer:
                self.adapter.set_attr(name, value.open())

    @property
    def steps(self) -> int:
        return self.progress[STEPS]

    def take_problems(self) -> dict[str, str]:
        problems, self.state.problems = self.state.problems, {}
        return problems

    # Calls

    def needs_a_reset_for(self, verb: str, name: str) -> bool:
        """A rebuilt env that was never reset would give answers that fit no episode."""
        if (
            self.was_reset
            or not self._request.replaces
            or verb not in ("call", "run", "get_attr", "has_attr")
        ):
            return False
        # It could not be reset again to make a method's change hold.
        changes = verb == "call" and name not in self.adapter.READ_ONLY and self.adapter.has_method(name)
        return not (changes and self.adapter.must_finish_episode)

    def answer(self, verb: str, name: str, argument: Any) -> Any:
        self._generators.enter_with_all(self.resident.streams)
        if verb == "checkpoint":
            self.state.find_generators(is_seeded=True)
            return self.state.save_generators(), self._next_seed
        if verb == "unpickle":
            return len(list(map(pickle.loads, argument)))
        if verb == "resume":
            return self._resume(*argument)
        if verb == "progress":
            return tuple(self.progress)
        self.adapter.altered = False
        try:
            return self._ask_adapter(verb, name, argument)
        finally:
            self.unchanged = self.unchanged and not self.adapter.altered

    def _ask_adapter(self, verb: str, name: str, argument: Any) -> Any:
        if verb == "set_attr":
            nearest = self.adapter.nearest_name(name)
            if name in self.task_attributes.own:
                self.task_attributes.own[name] = argument
            else:
                self.adapter.set_attr(name, argument)
            return nearest
        if verb == "call" and self.adapter.may_change_env(name):
            with self.starts.watching_call(name):
                result = self.adapter.call(name, argument)
                return self._wait(result) if self._wait and inspect.iscoroutine(result) else result
        if verb == "call" and name in ("reset", "step", "close"):  # which SB3's `env_method` allows
            self.starts.lose_track()
        return getattr(self.adapter, verb)(name, argument)

    def _resume(self, kept: SavedState, next_seed: int | None, ctx_seed: int) -> bool:
        """Returns false if only a new instance can, since this one was seeded as it was built."""
        if self.has_read("seed") and (self.was_reset or ctx_seed != self._ctx_seed):
            return False
        self._next_seed = next_seed
        self.unchanged = False
        self._update_context(seed=ctx_seed)
        self._seed_globals(ctx_seed)
        self._request = self._request._replace(kept=kept)
        self.restore(kept)
        self.starts.force()
        return True

    # Replays

    def begin_replay(
        self, start: EpisodeStart, attributes: dict[str, Pickled], carried: Container[str]
    ) -> None:
        """Become what the earlier instance was then. Of its carried attributes, only these are restored."""
        self._generators.enter_with_all(self.resident.streams)
        for name, value in attributes.items():
            self.adapter.set_attr(name, value.open())
        parts = {
            key: part for key, part in start.state.items() if key in carried or not key.startswith(CARRIED)
        }
        self.state.load(parts, for_replay=True)
        self.state.mute_files(start.file_sizes)
        self.progress[STEPS] = start.steps
        self.progress[EPISODES] = start.episodes
        self.start = None
        self._has_seed = True

    def end_replay(self, is_kept: bool) -> None:
        """An instance that is not kept leaves the files as they were."""
        if is_kept:
            self.state.unmute_files()
            self.state.find_generators(is_seeded=True)
            self.starts.after_replay()
        else:
            self.state.drop_videos()

    def _save_start(self, seed: int | None) -> None:
        steps, episodes = self.progress
        built_with = None if self.was_reset else self._request.kept.snapshot
        parts = self.starts.save(steps, seed is not None, built_with)
        self.start = parts, seed, self._ctx_seed, steps, episodes, self.state.file_sizes()

    def take_start(self, earlier_episodes: int, autoresets: bool) -> tuple[Any, ...] | None:
        """The fields of an `EpisodeStart`, or `None` if its state could not be saved."""
        assert self.start is not None
        *fields, file_sizes = self.start
        self.start = None
        return None if fields[0] is None else (*fields, earlier_episodes, autoresets, file_sizes)

    # Resets

    def begin_episode(
        self, row: int, seed: int | None, options: Pickled | None, standing: Pickled | None
    ) -> None:
        if seed is not None:
            self.end_task()
        if seed is not None and not (self._has_seed or self.was_reset or self._request.kept.snapshot):
            self._seed_globals(seed)
        has_start = self.unchanged or self.adapter.starts_as_built
        if not (has_start and self._has_unused_reset(seed, options)):
            self.reset(seed, options, standing)
        self.playing, self.adapter.ended = True, False
        if self.was_reset:
            self._next_seed = None
        self.adapter.write_start(row)

    def end_task(self) -> None:
        if self.task_attributes.own:
            self._generators.enter_with_all(self.resident.streams)
            self.task_attributes.lift(self.adapter)
            self.unchanged = False

    def begin_evaluated_episode(
        self, row: int, seed: int | None, options: Pickled | None, standing: Pickled | None
    ) -> None:
        """With a seed it is a new game, in which all chance comes from that. Without, the game's next life."""
        games = self.adapter.games
        mark = games.mark()
        if seed is not None:
            self.end_task()
            self._seed_globals(seed)
        self.begin_episode(row, seed, options, standing)
        is_new = games.note_reset(mark)
        if seed is not None and not is_new:  # a wrapper has only gone on to the next life
            raise MustRebuild
        if seed is None and is_new:
            self.adapter.writer.add_payload(row, "new_game", True)

    def _has_unused_reset(self, seed: int | None, options: Pickled | None) -> bool:
        """One that was made ahead of time will do. So will the first, if another would cost a rebuild."""
        if self.playing and (self.progress[STEPS] or not self.adapter.must_finish_episode):
            return False
        seeded = seed is not None and self.adapter.description.takes_seed
        return not seeded and not (options is not None and _open_options(options))

    def reset(self, seed: int | None, options: Pickled | None, standing: Pickled | None) -> None:
        if self.has_begun and self.adapter.must_finish_episode:
            raise MustRebuild
        given = None if options is None else _open_options(options)
        seed = self._next_seed if seed is None else seed
        starts = self.starts
        if seed is not None or given is not None:
            starts.force()
        steps = self.progress[STEPS]
        saves_start = steps >= starts.due_at and starts.wants_one(steps)
        if saves_start:
            self._save_start(seed)
        self._generators.enter(self.resident.streams)
        self.unchanged, for_once = False, bool(given)
        if given and TASK_ATTRIBUTES in given:
            self.task_attributes.impose(self.adapter, given[TASK_ATTRIBUTES])
            given = {key: value for key, value in given.items() if key != TASK_ATTRIBUTES} or None
        if standing is not None:
            given = {**_open_options(standing), **(given or {})}
        # Most envs start no process, and their resets need not pay for looking.
        looks = (self.children.pids or not self.was_reset) and self._wait is None
        before = self.children.look() if looks else None
        pids = self.children.pids
        self.has_begun = True
        try:
            self.adapter.reset(seed, given)
        finally:
            if before is not None:
                self.children.adopt(before)
        if not self.was_reset:
            self.state.find_attributes(required=True)
            if (
                self.children.pids and starts.is_on
            ):  # the ports and folders of its simulator are this instance's
                self.state.note_as_built()
        if saves_start and self.start is not None and self.start[0] is not None:
            self.start[0].update(self.state.save_carried(pids))
        self.was_reset, self.unchanged = True, not for_once

    @property
    def needs_own_worker(self) -> bool:
        """Whether its library serves one env only, or it has started a process that still runs."""
        return self._wait is None and bool(library_for_one_env() or self.children.has_simulator())

    def close(self) -> None:
        self._generators.enter(self.resident.streams)
        try:
            if hasattr(self._env, "close"):
                self._env.close()
        except Exception:
            traceback.print_exc()
        if self._ctx is not None:
            self._ctx.release_port()


def _open_options(options: Pickled) -> Mapping[str, Any]:
    try:
        return options.open()
    except Exception as error:
        raise BadData(f"its reset options cannot be unpickled in its worker ({error!r})") from error
