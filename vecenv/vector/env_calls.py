"""The methods of a pool that reach into its envs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gymnasium.utils.env_checker import data_equivalence

from vecenv.data.descriptions import Description
from vecenv.errors import warn_caller
from vecenv.pool.control.pending_call import PendingCall
from vecenv.vector.arguments import ArgumentChecks, EnvIds
from vecenv.vector.threads import one_thread_at_a_time


class EnvCalls(ArgumentChecks):
    """Calls, attributes and standing reset options."""

    _described: dict[int, Description]

    def _call_of(self, verb: str, name: str, argument: Any, env_ids: EnvIds) -> PendingCall:
        pickled = self._pickled(argument, f"the arguments of {name}")
        return PendingCall(verb, name, dict.fromkeys(self._ids(env_ids), pickled), self._pool.units)

    def _ask(self, verb: str, name: str, argument: Any, env_ids: EnvIds) -> tuple[Any, ...]:
        """Run the adapter's method `verb` in each env's worker."""
        return self._pool.finish_call(self._call_of(verb, name, argument, env_ids))

    def _method_call(self, name: str, args: Any, kwargs: Any, env_ids: EnvIds) -> PendingCall:
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"calling {name} behind the pool's back would corrupt its results: use envs.{name}()"
            )
        return self._call_of("call", name, (args, kwargs), env_ids)

    @one_thread_at_a_time
    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, through its wrappers. Running envs finish first, and keep their results.

        Args:
            name: The method. An attribute that is no method is returned as it is.
            *args: For the method.
            env_ids: The envs to ask; by default all.
            **kwargs: For the method.

        Returns:
            One value for each env asked.

        Raises:
            EnvError: The method raised, or its worker died. In the first case the error is also of the
                class that the env raised. Only this call fails.
            ValueError: `name` is "reset", "step" or "close".

        Example:
            >>> with vecenv.make("CartPole-v1", 3) as envs:
            ...     envs.call("get_wrapper_attr", "gravity", env_ids=[0, 2])
            (9.8, 9.8)
        """
        return self._pool.finish_call(self._method_call(name, args, kwargs, env_ids))

    @one_thread_at_a_time
    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of each env, through its wrappers. As in Gymnasium, a method is called.

        Args:
            name: The attribute.
            env_ids: The envs to ask; by default all.

        Returns:
            One value for each env asked.

        Raises:
            EnvError: An env lacks the attribute. The error is then an `AttributeError` too.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     envs.get_attr("gravity")
            (9.8, 9.8)
        """
        return self.call(name, env_ids=env_ids)

    @one_thread_at_a_time
    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute of each env, through its wrappers. An env that is rebuilt gets it again.

        A name that no env has gets a warning, since it is most likely misspelt.

        Args:
            name: The attribute.
            values: One value for all, or a list or tuple with one for each env.
            env_ids: The envs to change; by default all.

        Raises:
            ValueError: There are too few or too many values.
            EnvError: An env refused the value.

        Example:
            >>> with vecenv.make("CartPole-v1", 2) as envs:
            ...     envs.set_attr("gravity", [1.6, 3.7])
            ...     envs.get_attr("gravity")
            (1.6, 3.7)
        """
        ids = self._ids(env_ids)
        if not isinstance(values, list | tuple):
            pickled = [self._pickled(values, "the value")] * len(ids)
        elif len(values) == len(ids):
            pickled = [self._pickled(value, "the value") for value in values]
            by_env = dict(zip(ids, values))
            peers = self._pool.units.peers
            for env, value in by_env.items():
                if not (value is (first := by_env[peers(env).start]) or data_equivalence(value, first, True)):
                    raise ValueError("with batched=True the envs of one worker must all get the same value")
        else:
            raise ValueError(f"there are {len(values)} values for {len(ids)} envs")
        nearest = self._pool.finish_call(
            PendingCall("set_attr", name, dict(zip(ids, pickled)), self._pool.units)
        )
        if nearest and None not in nearest:
            hint = f" Did you mean {nearest[0]!r}?" if nearest[0] else ""
            warn_caller(f"set_attr has made {name!r}, which neither the env nor its wrappers had.{hint}")

    @one_thread_at_a_time
    def render(self) -> tuple[Any, ...]:
        """Render each env, in the `render_mode` that `env_kwargs` gave it.

        Returns:
            One frame for each env.

        Raises:
            EnvError: An env could not render.

        Example:
            >>> with vecenv.make("FrozenLake-v1", 2, env_kwargs={"render_mode": "ansi"}) as envs:
            ...     _ = envs.reset(seed=0)
            ...     [type(frame) for frame in envs.render()]
            [<class 'str'>, <class 'str'>]
        """
        return self.call("render")

    @one_thread_at_a_time
    def set_reset_options(self, options: Mapping[str, Any] | None, env_ids: EnvIds = None) -> None:
        """Set options for every later reset, automatic ones too. Those given to `reset` go on top.

        Args:
            options: The options. `None` takes them away.
            env_ids: The envs to change; by default all.

        Raises:
            ValueError: `options` has a "reset_mask".

        Example:
            >>> with vecenv.make("CartPole-v1", 1) as envs:
            ...     envs.set_reset_options({"low": 0.0, "high": 0.0})
            ...     envs.reset()[0]
            tensor([[0., 0., 0., 0.]])
        """
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict or None, not {options!r}")
        if options and "reset_mask" in options:
            raise ValueError("reset_mask is for one reset: pass it to reset(), or name the envs in env_ids")
        self._keep_options(dict.fromkeys(self._ids(env_ids), options or {}))

    def _keep_options(self, by_env: Mapping[int, Mapping[str, Any]]) -> None:
        kept = {}
        for env, options in by_env.items():
            earlier = self._pool.options_of(env) if self._described[env].keeps_options else {}
            kept[env] = {**earlier, **options}
        pickled = {env: self._pickled(merged, "options") if merged else None for env, merged in kept.items()}
        if pickled:
            self._pool.set_options(pickled)
