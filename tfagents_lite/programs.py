"""Traced programs, held apart from their variables so that they can be used again.

A `Shelf` passes an agent's programs on to its next build, which then traces nothing. And since
TensorFlow frees neither kernels nor what XLA compiled, a trace gives way to an equal earlier one.
"""

import collections
import dataclasses
import functools
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import CompilePlan, Jit, inside_xla
from tfagents_lite.errors import UsageError
from tfagents_lite.graphs import Graph
from tfagents_lite.models import full_precision
from tfagents_lite.ops import Tensors
from tfagents_lite.settings import note_reads, noting_reads
from tfagents_lite.startup import require_own_threads

_COMPILE_FAILURE = (
    r"tf2xla|XLA_\w+_JIT|XLA compil|compile-time constant|located in device"
    r"|could not find registered (platform|compiler)"  # A plugin's GPU, as with Metal or DirectML.
)
_INLINE = "SINGLE_THREADED_EXECUTOR"
# A graph takes some megabytes, so only the latest are remembered.
_MAX_LATEST, _MAX_ON_SHELF = 24, 24


class Program:
    """A concrete function of flat tensors, followed by what it had captured."""

    def __init__(self, concrete: Any, inline: bool) -> None:
        self.concrete, self.inline = concrete, inline
        self.size = len(concrete.graph.get_operations())
        # Or it would keep the variables alive, and with them a whole replay.
        concrete.set_external_captures([])
        concrete.graph.function_captures.clear()

    @functools.cached_property
    def digest(self) -> bytes:
        return Graph(self.concrete).digest()

    @functools.cached_property
    def calls_users_python(self) -> bool:
        return Graph(self.concrete).calls_users_python()

    @property
    def has_own_state(self) -> bool:
        graph = Graph(self.concrete)
        return graph.calls_users_python() or graph.has_stateful_draws()


# XLA's programs apart, so that cheap graphs do not push them out.
_latest = {jit: collections.deque[Program](maxlen=_MAX_LATEST) for jit in (False, True)}
_latest_lock = threading.Lock()


def _first_like(program: Program, jit: bool) -> Program:
    """An earlier program that computes the same, or else this one."""
    if not jit and program.has_own_state:
        return program
    with _latest_lock:
        for known in (latest := _latest[jit]):
            alike = (known.size, known.inline) == (program.size, program.inline)
            if alike and known.digest == program.digest:
                latest.remove(program := known)
                break
        latest.append(program)
    return program


class Kept(NamedTuple):
    """A program, and what must be as it was for the program to be right."""

    program: Program
    outputs: Any
    key: Any
    # The seed and the tunable settings that the trace read as plain numbers.
    read: dict[str, Any]
    # The name, shape and dtype of each variable that it takes.
    variables: list[tuple[Any, ...]]


@dataclasses.dataclass
class Shelf:
    """The programs that one build of an agent leaves to the next."""

    kept: collections.deque[Kept] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_MAX_ON_SHELF)
    )
    tags: list[str] = dataclasses.field(default_factory=list)
    """The logged tags, in the order of the slots that these programs write to."""


class Constants(NamedTuple):
    """What traces may have taken from an agent as it stood."""

    structure: Any
    """All that shapes its graphs, in a form that `==` compares."""
    numbers: dict[str, Any]
    """The seed and the tunable settings, which matter only to a trace that has read them."""


def _signature(variable: tf.Variable) -> tuple[Any, ...]:
    return tuple(variable.shape), variable.dtype, variable.device


def _spec_of(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


def _leaves(nest: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(nest) if x is not None]


def _filled(nest: Any, leaves: Sequence[Any]) -> Any:
    """The inverse of `_leaves`."""
    rest = iter(leaves)
    return tf.nest.map_structure(lambda x: None if x is None else next(rest), nest)


class Traced:
    """A function of nested tensors, which gets its program at the first call.

    An `inline` one runs on the calling thread, saving a thread switch. In that mode a branch or a
    call nested inside a branch can deadlock, so a function that has one runs as usual.
    """

    def __init__(
        self,
        programs: "Programs",
        name: Any,
        function: Callable[..., Any],
        jit: bool = False,
        inline: bool = False,
    ) -> None:
        self._programs, self._function, self._jit = programs, function, jit
        self._name, self._inline = name, inline
        self.concrete: Any = None
        self.outputs: Any = None
        """The specs of its results, nested as they are."""
        self.captured: list[tf.Tensor] = []
        self._read: set[str] = set()

    def prepare(self, *arguments: Any) -> None:
        """Find or trace the program. The arguments are tensors, or their specs."""
        if self.concrete is None:
            specs = tf.nest.map_structure(_spec_of, arguments)
            key = (self._name, self._jit, self._inline, specs)
            if found := self._programs.find(key):
                kept, self.captured = found
                self._adopt(kept.program, kept.outputs, set(kept.read))
            else:
                self._trace(specs, key)
        note_reads(*self._read)  # An outer trace depends on them too.

    def _adopt(self, program: Program, outputs: Any, read: set[str]) -> None:
        self.concrete, self._inline = program.concrete, program.inline
        self.outputs, self._read = outputs, read
        self._dtypes = [x.dtype for x in _leaves(outputs)]

    def _concrete(self, specs: Any) -> Any:
        def flat(*leaves: tf.Tensor) -> list[tf.Tensor]:
            results = self._function(*_filled(specs, leaves))
            self.outputs = tf.nest.map_structure(_spec_of, results)
            return _leaves(results)

        # Its name shows in profiles, and in the files of XLA's cache.
        flat.__name__ = self._name if isinstance(self._name, str) else "arrays"
        function = tf.function(flat, jit_compile=self._jit, autograph=False)
        return function.get_concrete_function(*_leaves(specs))

    def _trace(self, specs: Any, key: Any) -> None:
        with noting_reads() as read:
            if self._inline:
                with tf.experimental.function_executor_type(_INLINE):
                    concrete = self._concrete(specs)
                self._inline = not Graph(concrete).has_nested_branch()
            if not self._inline:
                concrete = self._concrete(specs)
        self.captured = list(concrete.captured_inputs)
        self._programs.refuse_retired(self.captured)
        program = _first_like(Program(concrete, self._inline), self._jit)
        self._adopt(program, self.outputs, read)
        self._programs.keep(program, self.outputs, key, read, self.captured)

    def call_op(self, leaves: Sequence[Any]) -> Sequence[tf.Tensor]:
        """Call it outside XLA through the raw op, which skips most of a call's cost."""
        results: Sequence[tf.Tensor] = tf.raw_ops.StatefulPartitionedCall(
            args=[*leaves, *self.captured],
            Tout=self._dtypes,
            f=self.concrete,
            executor_type=_INLINE * self._inline,
        )
        return results

    def __call__(self, *arguments: Any) -> Any:
        self.prepare(*arguments)
        leaves = _leaves(arguments)
        if self._inline:
            return _filled(self.outputs, self.call_op(leaves))
        results = self.concrete.inference_fn.call_flat(*leaves, *self.captured)
        return _filled(self.outputs, results or ())


class Programs:
    """An agent's traced functions, by name. Each is compiled as far as `plan` allows."""

    def __init__(
        self,
        plan: CompilePlan,
        constants: Callable[[], Constants],
        shelf: Shelf | None = None,
        retired: Sequence[tf.Tensor] = (),
    ) -> None:
        """`retired` has the `handles` of earlier builds, which no trace may use unless known."""
        self.plan, self._constants, self.shelf = plan, constants, shelf or Shelf()
        self.traced: dict[str, Traced] = {}
        self.on_drop: list[Callable[[], None]] = []
        """Functions that renew what depends on the programs or the plan."""
        self._variables: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._retired = weakref.WeakValueDictionary({id(x): x for x in retired})

    def handles(self) -> list[tf.Tensor]:
        """The handles of the variables that this build and the earlier ones have named."""
        return [*self._retired.values(), *(x.handle for x in self._variables.values())]

    def know(self, prefix: str, variables: Mapping[Any, Any]) -> None:
        """Name variables, so that a kept program can be given those of the same names."""
        if self.plan.placement.strategy is None:
            for name, x in variables.items():
                variable = x.value if isinstance(x, keras.Variable) else x
                self._variables[f"{prefix}/{name}"] = variable
                self._retired.pop(id(variable.handle), None)

    def refuse_retired(self, captured: Sequence[tf.Tensor]) -> None:
        if any(id(tensor) in self._retired for tensor in captured):
            raise UsageError(
                "Training would use variables that this agent had before configure or restart. "
                "Remove @tf.function from its methods, which are compiled anyway, and create "
                "all that holds its networks in build."
            )

    def _key(self, key: Any, constants: Constants) -> Any:
        return key, self.plan.jit, constants.structure

    def keep(
        self, program: Program, outputs: Any, key: Any, read: set[str], captured: Sequence[Any]
    ) -> None:
        """Put a new trace on the shelf, if all that it depends on is known."""
        names = {id(x.handle): (name, *_signature(x)) for name, x in self._variables.items()}
        with tf.init_scope(), noting_reads():
            constants = self._constants()
        if all(id(x) in names for x in captured):
            numbers = {k: x for k, x in constants.numbers.items() if read & {k, "__dict__"}}
            variables = [names[id(x)] for x in captured]
            self.shelf.kept.append(
                Kept(program, outputs, self._key(key, constants), numbers, variables)
            )

    def find(self, key: Any) -> tuple[Kept, list[tf.Tensor]] | None:
        """A program from the shelf that is still right, and the variables to call it with."""
        candidates = [x for x in self.shelf.kept if x.key[0] == key]
        if not candidates:
            return None
        with tf.init_scope(), noting_reads():
            constants = self._constants()
        held = {(name, *_signature(x)): x.handle for name, x in self._variables.items()}
        for kept in candidates:
            if (
                kept.key == self._key(key, constants)
                and all(constants.numbers[name] == x for name, x in kept.read.items())
                and all(variable in held for variable in kept.variables)
                and not kept.program.calls_users_python
            ):
                return kept, [held[variable] for variable in kept.variables]
        return None

    def get(
        self, name: str, function: Callable[..., Any], level: Jit | None, inline: bool = False
    ) -> Callable[..., Any]:
        """`function`, traced once, and compiled if XLA may take a part as large as `level`."""
        if self.plan.eager:
            return function
        if name not in self.traced:
            jit = level is not None and self.plan.jit >= level and not inline
            self.traced[name] = Traced(self, name, function, jit, inline)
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
            self.plan = dataclasses.replace(self.plan, jit=level)
            self.drop()

    def drop_xla_after(self, error: tf.errors.OpError) -> bool:
        """If `error` is XLA's refusal and the plan allows it, go on without XLA and return True."""
        plan = self.plan
        if not (
            plan.may_drop_xla and plan.jit and re.search(_COMPILE_FAILURE, error.message, re.I)
        ):
            return False
        node = re.search(r"\{\{node ([^}]+)\}\}", error.message)
        warnings.warn(
            f"XLA cannot compile {node[1] if node else 'a part of this agent'}, so training "
            "goes on without it, more slowly. Set jit_compile=False to skip the attempt.",
            stacklevel=4,
        )
        self.limit_to(Jit.NOTHING)
        return True


class ArrayCalls:
    """Calls tensor code on NumPy arrays, in float32. Each function is traced for any batch size."""

    def __init__(self, programs: Programs, models: Sequence[keras.Layer], constants: Any) -> None:
        """`constants` are those that these traces hold, beside what training's do."""
        self._programs, self._models, self._constants = programs, models, constants
        self.traced: dict[tuple[str, ...], tuple[Traced, list[str], list[str]]] = {}

    def __call__(
        self, name: str, function: Callable[[Tensors], Tensors], arrays: dict[str, Any]
    ) -> dict[str, np.ndarray]:
        inside_xla.get_clear(self._programs)
        require_own_threads()
        plan = self._programs.plan
        if plan.eager:
            with full_precision(*self._models), tf.device(plan.placement.device):
                results = function({key: tf.constant(x) for key, x in arrays.items()})
            return {key: x.numpy() for key, x in results.items()}
        signature = (name, *arrays)
        if signature not in self.traced:

            def placed(tensors: Tensors) -> Tensors:
                with tf.device(plan.placement.device):
                    return function(tensors)

            specs = {
                key: tf.TensorSpec((None, *x.shape[1:]) if x.ndim else (), x.dtype)
                for key, x in arrays.items()
            }
            traced = Traced(self._programs, (name, self._constants), placed)
            with full_precision(*self._models):
                traced.prepare(specs)
            self.traced[signature] = traced, sorted(specs), sorted(traced.outputs)
        traced, inputs, outputs = self.traced[signature]
        tensors = traced.call_op([arrays[key] for key in inputs])
        return {key: x.numpy() for key, x in zip(outputs, tensors, strict=True)}
