"""Reaching into the envs that an agent trains in."""

from collections.abc import Callable, Sequence
from typing import Any

from tfagents_lite.errors import SettingsError


class LiveEnvs:
    """The training envs, wherever they run, with the methods of a Gymnasium `VectorEnv`.

    Values that are set here are set again in new envs: after `load` or `configure`, and for
    evaluation. A call is not repeated there, so `fit` is refused until you have made it again.
    """

    def __init__(self, access: Callable[[str, str, Sequence[Any]], list[Any]], size: int) -> None:
        self._access, self.num_envs = access, size

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, and return the results. Other attributes are just read.

        `render`, `action_masks` and methods named `get_*`, `is_*` or `has_*` count as reading.
        """
        return tuple(self._access("call", name, [(args, kwargs)]))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's value of an attribute, from whichever wrapper has it."""
        return tuple(self._access("get", name, [None]))

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute to one value, or to those of a list or a tuple with one per env."""
        if isinstance(values, list | tuple) and len(values) != self.num_envs:
            raise SettingsError(
                f"set_attr takes a list or a tuple as one value per env, so it needs "
                f"{self.num_envs}, not {len(values)}. To give each env the same list, use "
                f"[value] * {self.num_envs}."
            )
        self._access("set", name, values if isinstance(values, list | tuple) else [values])

    def forget(self, name: str) -> None:
        """Declare that new envs do not need what `call` or `set_attr` did under this name."""
        self._access("forget", name, [])
