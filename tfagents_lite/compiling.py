"""Where tensor code runs, how much of it XLA compiles, and the programs that result."""

import concurrent.futures
import contextlib
import dataclasses
import enum
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import bridge
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.networks import full_precision, has_convolution
from tfagents_lite.ops import Tensors
from tfagents_lite.settings import AgentSettings
from tfagents_lite.startup import require_own_threads

HOST = "/device:CPU:0"

_T = TypeVar("_T")
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_COMPILE_FAILURE = r"tf2xla|XLA_\w+_JIT|XLA compil|compile-time constant|located in device"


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


def _spec_of(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


class Traced:
    """A function that is traced at its first call, and never again."""

    def __init__(self, function: Callable[..., Any], jit: bool) -> None:
        self._function, self._jit = function, jit
        self.concrete: Any = None

    def prepare(self, *arguments: Any) -> Any:
        if self.concrete is None:
            specs = tf.nest.map_structure(_spec_of, arguments)
            function = tf.function(self._function, jit_compile=self._jit, autograph=False)
            self.concrete = function.get_concrete_function(*specs)
        return self.concrete

    def __call__(self, *arguments: Any) -> Any:
        return self.prepare(*arguments)(*arguments)


def _has_nested_branch(graph: tf.Graph) -> bool:
    """Whether a branch holds another branch or a call, outside XLA."""
    definition = graph.as_graph_def()
    bodies = {body.signature.name: body.node_def for body in definition.library.function}

    def search(nodes: Any, branched: bool) -> bool:
        for node in nodes:
            if branched and node.op in _BRANCHES | _CALLS:
                return True
            if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
                continue
            names = [f.name for x in node.attr.values() for f in (x.func, *x.list.func) if f.name]
            if any(
                search(bodies.get(name, ()), branched or node.op in _BRANCHES) for name in names
            ):
                return True
        return False

    return search(definition.node, False)


class Inline(Traced):
    """A traced function with one result that runs on the calling thread, saving a thread switch.

    In this mode a branch or a call nested inside a branch can deadlock, so a function that has
    one runs as an ordinary `Traced`.
    """

    _EXECUTOR = "SINGLE_THREADED_EXECUTOR"
    _inline = True

    def prepare(self, *arguments: Any) -> Any:
        if self.concrete is None and self._inline:
            with tf.experimental.function_executor_type(self._EXECUTOR):
                graph = super().prepare(*arguments).graph
            if _has_nested_branch(graph):
                self.concrete, self._inline = None, False
        return super().prepare(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        concrete = self.prepare(*arguments)
        if not self._inline:
            return concrete(*arguments)
        return tf.raw_ops.StatefulPartitionedCall(
            args=[*arguments, *concrete.captured_inputs],
            Tout=[concrete.outputs[0].dtype],
            f=concrete,
            executor_type=self._EXECUTOR,
        )[0]


class ArrayFunction:
    """A traced function from a dict of arrays to a dict of arrays.

    It is called through the raw op, which skips most of `tf.function`'s cost per call.
    """

    def __init__(self, function: Callable[..., Any], specs: dict[str, tf.TensorSpec]) -> None:
        self._names = sorted(specs)
        traced = tf.function(function, jit_compile=False, autograph=False)
        self._concrete = traced.get_concrete_function(specs)
        self._captured = self._concrete.captured_inputs
        self._outputs = sorted(self._concrete.structured_outputs)
        self._dtypes = [tensor.dtype for tensor in self._concrete.outputs]

    def __call__(self, arrays: dict[str, Any]) -> dict[str, Any]:
        inputs = [arrays[name] for name in self._names]
        results = tf.raw_ops.StatefulPartitionedCall(
            args=[*inputs, *self._captured], Tout=self._dtypes, f=self._concrete
        )
        return {name: x.numpy() for name, x in zip(self._outputs, results, strict=True)}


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

    def limit_for(self, models: Sequence[keras.Layer]) -> Jit:
        # On a CPU, a convolution is ten times slower inside an XLA loop than outside one.
        return Jit.UPDATE if self.placement.on_cpu and has_convolution(models) else Jit.LOOP


class Programs:
    """An agent's traced functions, by name. Each is compiled as far as `plan` allows."""

    def __init__(self, plan: CompilePlan) -> None:
        self.plan = plan
        self.traced: dict[str, Traced] = {}
        self.on_drop: list[Callable[[], None]] = []
        """Functions that discard traced code which is kept elsewhere."""

    def get(
        self, name: str, function: Callable[..., Any], level: Jit | None, inline: bool = False
    ) -> Callable[..., Any]:
        """`function`, traced once, and compiled if XLA may take a part as large as `level`."""
        if self.plan.eager:
            return function
        if name not in self.traced:
            jit = level is not None and self.plan.jit >= level
            self.traced[name] = Inline(function, jit=False) if inline else Traced(function, jit)
        return self.traced[name]

    def update_program(self, name: str, update: Callable[..., Any]) -> Callable[..., Any]:
        """`update` as an XLA program of its own, unless a larger program will hold it."""
        return self.get(name, update, Jit.UPDATE) if self.plan.jit == Jit.UPDATE else update

    def drop(self) -> None:
        self.traced.clear()
        for drop in self.on_drop:
            drop()

    def limit_to(self, level: Jit) -> None:
        """Switch to a plan in which XLA compiles no more than `level`."""
        if level < self.plan.jit:
            self.drop()
            self.plan = dataclasses.replace(self.plan, jit=level)

    def drop_xla_after(self, error: tf.errors.OpError) -> bool:
        """If `error` is XLA's refusal and the plan allows it, go on without XLA and return True."""
        plan = self.plan
        if not (plan.may_drop_xla and plan.jit and re.search(_COMPILE_FAILURE, error.message)):
            return False
        node = re.search(r"\{\{node ([^}]+)\}\}", error.message)
        warnings.warn(
            f"XLA cannot compile {node[1] if node else 'a part of this agent'}, so training "
            "goes on without it, more slowly. Set jit_compile=False to skip the attempt.",
            stacklevel=4,
        )
        self.limit_to(Jit.NOTHING)
        return True


class _InsideXla(threading.local):
    """Whether this thread runs an env's step for an XLA program, which locks its variables."""

    active = False

    def refuse(self) -> None:
        if self.active:
            raise UsageError("An env that uses an agent inside step needs env_thread='caller'.")


inside_xla = _InsideXla()


class ArrayCalls:
    """Calls tensor code on NumPy arrays, in float32. Each function is traced for any batch size."""

    def __init__(self, plan: CompilePlan, models: Sequence[keras.Layer]) -> None:
        self._placement, self._eager, self._models = plan.placement, plan.eager, models
        self.traced: dict[tuple[str, ...], ArrayFunction] = {}

    def __call__(
        self, name: str, function: Callable[[Tensors], Tensors], arrays: dict[str, Any]
    ) -> dict[str, np.ndarray]:
        inside_xla.refuse()
        require_own_threads()
        if self._eager:
            with full_precision(*self._models), tf.device(self._placement.device):
                results = function({key: tf.constant(x) for key, x in arrays.items()})
            return {key: x.numpy() for key, x in results.items()}
        signature = (name, *arrays)
        if signature not in self.traced:

            def placed(tensors: Tensors) -> Tensors:
                with tf.device(self._placement.device):
                    return function(tensors)

            specs = {
                key: tf.TensorSpec((None, *x.shape[1:]) if x.ndim else (), x.dtype)
                for key, x in arrays.items()
            }
            with full_precision(*self._models):
                self.traced[signature] = ArrayFunction(placed, specs)
        return self.traced[signature](arrays)
