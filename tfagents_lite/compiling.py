"""Where tensor code runs, and how much of it XLA compiles."""

import concurrent.futures
import contextlib
import dataclasses
import enum
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import keras
import tensorflow as tf

from tfagents_lite import bridge
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.models import has_convolution
from tfagents_lite.settings import AgentSettings
from tfagents_lite.startup import require_own_threads

HOST = "/device:CPU:0"

_T = TypeVar("_T")


class Jit(enum.IntEnum):
    """The largest part of the loop that is one XLA program."""

    NOTHING = 0
    UPDATE = 1
    LEARNING = 2
    LOOP = 3


def find_device(wanted: str | None) -> str:
    present = [device.name for device in tf.config.list_logical_devices()]
    if wanted is None:
        return next((name for name in present if ":GPU:" in name), HOST)
    match = re.fullmatch(r"/?(?:device:)?([a-z]+)(?::(\d+))?", wanted.strip().lower())
    name = f"/device:{match[1].upper()}:{match[2] or 0}" if match else wanted
    if name not in present:
        found = ", ".join(short_name(name) for name in present)
        hint = " A GPU needs its driver and the 'gpu' extra." if "GPU" in name else ""
        raise SettingsError(f"device={wanted!r} is not here. TensorFlow sees: {found}.{hint}")
    return name


def short_name(device: str) -> str:
    return device.removeprefix("/device:")


class Placement:
    """A device, or the distribution strategy in whose scope the agent was built."""

    def __init__(self, device: str | None) -> None:
        self.strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        if self.strategy is not None and device is not None:
            raise SettingsError("A distribution strategy chooses the devices: leave device unset.")
        if self.strategy is None:
            self.devices = [find_device(device)]
        else:
            specs = map(tf.DeviceSpec.from_string, self.strategy.extended.worker_devices)
            self.devices = [f"/device:{s.device_type}:{s.device_index}" for s in specs]
        self.device = self.devices[0]
        self.on_cpu = ":CPU:" in self.device
        self.on_host = self.strategy is None and self.device == HOST

    def __str__(self) -> str:
        return ", ".join(map(short_name, self.devices))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        require_own_threads()
        with tf.device(self.device) if self.strategy is None else self.strategy.scope():
            yield

    def unreplicated(self, build: Callable[[], _T], device: str | None = None) -> _T:
        """Call `build` so that its variables exist once, whatever strategy is in force."""

        def placed() -> _T:
            with tf.device(device or self.device):
                return build()

        if self.strategy is None:
            return placed()
        # A strategy's scope belongs to a thread, and there is no public way to leave it.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(placed).result()

    def per_replica(self, function: Callable[..., Any], batch: Any, *shared: Any) -> list[Any]:
        """Run `function` on each replica's share of the rows of `batch`."""
        if self.strategy is None:
            return [function(batch, *shared)]

        def share(context: Any) -> Any:
            def rows(x: tf.Tensor | None) -> tf.Tensor | None:
                if x is None:
                    return None
                return tf.split(x, context.num_replicas_in_sync)[context.replica_id_in_sync_group]

            return tf.nest.map_structure(rows, batch)

        shares = self.strategy.experimental_distribute_values_from_function(share)
        results = self.strategy.run(function, (shares, *shared))
        return list(self.strategy.experimental_local_results(results))

    def require_even_split(self, name: str, size: int) -> None:
        if size % len(self.devices):
            raise SettingsError(
                f"{name} is {size}, which {len(self.devices)} replicas cannot share equally."
            )

    def when(self, condition: tf.Tensor, function: Callable[..., Any], *arguments: Any) -> None:
        """Run `function` if `condition` holds, from inside one replica's update."""

        def branch(run: Callable[[], Any], condition: tf.Tensor) -> None:
            def taken() -> None:
                run()

            tf.cond(condition, taken, lambda: None)

        def together(strategy: Any, condition: Any, arguments: Any) -> None:
            first = strategy.experimental_local_results(condition)[0]
            branch(lambda: strategy.run(function, arguments), first)

        if self.strategy is None or tf.distribute.in_cross_replica_context():
            branch(lambda: function(*arguments), condition)
        else:
            # Replicas cannot meet inside a branch, so they meet first and branch as one.
            tf.distribute.get_replica_context().merge_call(together, (condition, arguments))


@dataclasses.dataclass(frozen=True)
class CompilePlan:
    """Where an agent runs, and how much of its loop XLA compiles."""

    placement: Placement
    jit: Jit
    eager: bool
    may_drop_xla: bool
    """Whether training goes on without XLA if that cannot compile it."""

    @classmethod
    def of(cls, settings: AgentSettings) -> Self:
        placement = Placement(settings.device)
        allowed = settings.jit_compile and not (settings.run_eagerly or placement.strategy)
        jit = Jit.LOOP if allowed else Jit.NOTHING
        return cls(placement, jit, settings.run_eagerly, settings.jit_compile == "auto")

    @property
    def bridged(self) -> bool:
        """Whether one XLA program can hold the whole loop, steps of Gymnasium envs included."""
        return self.jit == Jit.LOOP and self.placement.on_host and bridge.available()

    @property
    def inline(self) -> bool:
        """Whether a loop around Python envs runs on the calling thread."""
        return self.eager or (self.placement.on_host and not self.bridged)

    def limit_for(self, models: Sequence[keras.Layer]) -> Jit:
        # On a CPU, a convolution is ten times slower inside an XLA loop than outside one.
        return Jit.UPDATE if self.placement.on_cpu and has_convolution(models) else Jit.LOOP


class _InsideXla(threading.local):
    """Whether this thread runs an env's step for an XLA program, which locks its variables."""

    active = False
    waiting: tuple[object, Callable[[], None]] | None = None
    """The owner of a program that waits for a step on this thread, and what makes it return."""

    def get_clear(self, owner: object) -> None:
        """Call before using the variables of the agent whose `Programs` are `owner`."""
        if self.waiting is not None and self.waiting[0] is owner:
            self.waiting[1]()
        if self.active:
            raise UsageError("An env that uses an agent inside step needs env_thread='caller'.")


inside_xla = _InsideXla()
