"""A counting env whose every row can be checked, and that fails when told to."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv.records import EnvContext
from vecenv.sizes import Size, parse_size


def _raise(error: Exception) -> NoReturn:
    raise error


def _hang() -> None:
    """In C code that holds the GIL, where no Python thread or signal handler can help."""
    sleep = ctypes.PyDLL("kernel32").Sleep if sys.platform == "win32" else ctypes.PyDLL(None).sleep
    while True:
        sleep(3600)


_FAULTS: dict[str, Callable[[], Any]] = {
    "raise": lambda: _raise(RuntimeError("a planted failure")),
    "bug": lambda: _raise(ValueError("a planted bug")),
    "exit": lambda: os._exit(3),
    "segfault": faulthandler._sigsegv,  # type: ignore[attr-defined]
    "kill": lambda: os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM)),
    "hang": _hang,
}
_PHASES = ("init", "reset", "step", "close")


class FaultyEnv(gymnasium.Env):
    """Observes `[episode key, steps, sum of actions, resets]`, then `padding` copies of key + steps.

    The key comes from the env's generator. A step pays `steps + action / 4`. After `episode_length`
    steps the episode is terminated if its key is even, else truncated.

    `fault` ("raise", "bug", "exit", "segfault", "kill" or "hang") strikes in `phase` ("init",
    "reset", "step" or "close") once `after` such calls have succeeded, in the env's first
    `launches` launches (`None`: in all). The first reset takes `memory`; each step takes
    `step_time` seconds and leaks `leak`; each reset leaks `reset_leak`.

    A failure gives a crash row. If the env is `replayable`, a pool replays its episode instead, as it
    does for other envs, and its count of resets is kept.
    """

    _vecenv_unkept = "_fault", "_phase", "_after", "_held"  # a fault is planted in one instance

    def __init__(
        self,
        fault: str | None = None,
        phase: str = "step",
        after: int = 0,
        launches: int | None = 1,
        *,
        episode_length: int = 20,
        padding: int = 0,
        step_time: float = 0.0,
        memory: Size = 0,
        leak: Size = 0,
        reset_leak: Size = 0,
        ctx: EnvContext | None = None,
        replayable: bool = False,
    ) -> None:
        self._vecenv_replayable = replayable
        if replayable:
            self.state_dict = self._save_resets
            self.load_state_dict = self._load_resets
        self.observation_space = spaces.Box(0, 2**40, (4 + padding,), np.int64)
        self.action_space = spaces.Discrete(3)
        self.ctx, self.episode_length, self.step_time = ctx, episode_length, step_time
        self.resets = 0
        self._has_memory = False
        self._memory, self._leak, self._reset_leak = map(parse_size, (memory, leak, reset_leak))
        self._key = self._steps = self._sum = 0
        self._padding = padding
        self._held: list[bytes] = []
        self.arm(fault, phase, after)
        if ctx is not None and launches is not None and ctx.restarts >= launches:
            self.arm(None)
        self._enter("init")

    def arm(self, fault: str | None, phase: str = "step", after: int = 0) -> None:
        """Plant a fault in a running env: `envs.call("arm", "segfault", env_ids=[2])`."""
        if (fault is not None and fault not in _FAULTS) or phase not in _PHASES:
            raise ValueError(f"fault must be one of {list(_FAULTS)}, and phase one of {list(_PHASES)}")
        self._fault, self._phase, self._after = fault, phase, after

    def _save_resets(self) -> dict[str, int]:
        return {"resets": self.resets}

    def _load_resets(self, state: dict[str, int]) -> None:
        self.resets = state["resets"]

    def _enter(self, phase: str) -> None:
        if self._fault is not None and phase == self._phase:
            self._after -= 1
            if self._after == -1:
                _FAULTS[self._fault]()

    def _simulate(self, take: int) -> None:
        if take:
            self._held.append(b"\1" * take)

    def _observe(self) -> np.ndarray:
        obs = np.full(4 + self._padding, self._key + self._steps, np.int64)
        obs[:4] = self._key, self._steps, self._sum, self.resets
        return obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._enter("reset")
        self._simulate(self._reset_leak if self._has_memory else self._memory)
        self._has_memory = True
        self.resets += 1
        self._key, self._steps, self._sum = int(self.np_random.integers(2**31)), 0, 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._enter("step")
        self._simulate(self._leak)
        if self.step_time:
            time.sleep(self.step_time)
        self._steps += 1
        self._sum += int(action)
        over, even = self._steps >= self.episode_length, self._key % 2 == 0
        return self._observe(), self._steps + int(action) / 4, over and even, over and not even, {}

    def close(self) -> None:
        self._enter("close")


class SimulatorEnv(FaultyEnv):
    """A `FaultyEnv` whose memory and leaks are in a real child process, which starts in the first reset.

    Like many real ones, the simulator outlives an env that is killed, and the env waits for ever if
    the simulator dies. `launch` is "child", "session" (in a session of its own), "shell" (behind
    one) or "daemon" (orphaned at once). With `relaunch`, every reset starts a new one.
    """

    def __init__(
        self,
        *args: Any,
        launch: str = "child",
        relaunch: bool = False,
        ctx: EnvContext | None = None,
        **kwargs: Any,
    ) -> None:
        if launch not in ("child", "session", "shell", "daemon"):
            raise ValueError(f"launch must be 'child', 'session', 'shell' or 'daemon', not {launch!r}")
        self.simulator_pid: int | None = None
        self._launch_as, self._relaunch = launch, relaunch
        self._process: subprocess.Popen[bytes] | None = None
        super().__init__(*args, ctx=ctx, **kwargs)

    def _launch(self) -> None:
        # Keeping both ends is what leaves the pipes open when the simulator dies.
        self._requests, self._replies = os.pipe(), os.pipe()
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("simulator.py"))]
        if self._launch_as == "shell" and sys.platform == "win32":
            command = ["cmd", "/c", "call", *command]
        elif self._launch_as == "shell":
            command = ["sh", "-c", f"{shlex.join(command)}; exit $?"]
        elif self._launch_as == "daemon":
            launcher = f"import subprocess; subprocess.Popen({command}, stdin=0, stdout=1)"
            command = [*command[:-1], "-c", launcher]
        self._process = subprocess.Popen(
            command,
            stdin=self._requests[0],
            stdout=self._replies[1],
            start_new_session=self._launch_as in ("session", "daemon"),
        )
        if self._launch_as == "daemon":
            self._process.wait()

    def _simulate(self, take: int) -> None:
        os.write(self._requests[1], take.to_bytes(8, "little", signed=True))
        self.simulator_pid = int.from_bytes(os.read(self._replies[0], 8), "little")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if self._relaunch:
            self._quit()
        if self._process is None:
            self._launch()
        return super().reset(seed=seed, options=options)

    def _quit(self) -> None:
        if self._process is not None:
            os.write(self._requests[1], (-1).to_bytes(8, "little", signed=True))
            self._process.wait()
            for end in (*self._requests, *self._replies):
                os.close(end)
            self._process = None

    def close(self) -> None:
        super().close()
        self._quit()
