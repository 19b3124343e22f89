"""The seed and the continuous settings, in variables, so that one program serves all values."""

from typing import Any

import tensorflow as tf

from tfagents_lite.ops import counted_key, stream_base
from tfagents_lite.schedules import VariableSchedule
from tfagents_lite.settings import AgentSettings, ReplaySettings

_STREAMS = (
    *("start", "collect", "act", "replay", "shuffle", "update"),
    *("population", "members", "mean", "imitate", "demonstrations"),
)


class Keys:
    """The random streams of one seed."""

    def __init__(self, seed: int) -> None:
        bases = [stream_base(seed, stream) for stream in _STREAMS]
        self.variable = tf.Variable(bases, dtype=tf.int64, trainable=False)

    def __call__(self, stream: str, counter: Any) -> tf.Tensor:
        """The same key as `stream_key` gives for this seed."""
        return counted_key(tf.gather(self.variable, _STREAMS.index(stream)), counter)


class Tunables:
    """The continuous settings by name, for tensor code. A new value compiles nothing.

    Each is a scalar variable, or None if it is unset. One that may follow a schedule is read
    with `tfl.schedules.value_at`. Change them with `configure`.
    """

    def __init__(self, settings: AgentSettings) -> None:
        self._held: dict[str, Any] = {}
        values = settings.tunable()
        if isinstance(settings, ReplaySettings):
            values["conservatism"] = 0.0  # As on an env. `fit_offline` assigns the weight it uses.
        for name, value in values.items():
            if value is None:
                self._held[name] = None
            elif settings.takes_schedule(name):
                self._held[name] = VariableSchedule(value)
            else:
                dtype = tf.int64 if name in settings.tunable_counts else tf.float32
                self._held[name] = tf.Variable(value, dtype=dtype, trainable=False)

    def __getattr__(self, name: str) -> Any:
        held = vars(self).get("_held", {})
        if name not in held:
            raise AttributeError(
                f"{name} is not among the continuous settings: {', '.join(held)}. "
                "Read any other from settings."
            )
        return held[name]

    def variables(self) -> dict[str, tf.Variable]:
        """The variables behind them, by the settings' names."""
        return {k: getattr(x, "variable", x) for k, x in self._held.items() if x is not None}
