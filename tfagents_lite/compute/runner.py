"""Tracing an agent's programs, compiling as much of them as pays, and running them."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tfagents_lite.compute import bridge
from tfagents_lite.compute.compiling import Inline, Traced
from tfagents_lite.compute.placement import Jit, Placement
from tfagents_lite.networks import has_convolution

_T = TypeVar("_T")
_COMPILE_FAILURE = r"tf2xla|XLA_\w+_JIT|XLA compil|compile-time constant|located in device"


class Runner:
    def __init__(self, placement: Placement, settings: Any) -> None:
        self._placement, self._optional = placement, settings.jit_compile == "auto"
        self.eager: bool = settings.run_eagerly
        allowed = settings.jit_compile and not (self.eager or placement.strategy)
        self.jit = Jit.LOOP if allowed else Jit.NOTHING
        self.programs: dict[str, Traced] = {}
        # Whatever holds traced code of its own is told here when that code is out of date.
        self.on_drop: list[Callable[[], None]] = []

    def limit_to(self, level: Jit) -> None:
        self.jit = min(self.jit, level)

    def consider(self, models: Sequence[keras.Layer]) -> None:
        # On a CPU, a convolution is ten times slower inside an XLA loop than outside one.
        if self._placement.on_cpu and has_convolution(models):
            self.limit_to(Jit.UPDATE)

    def program(self, name: str, function: Callable[..., Any], level: Jit | None) -> Any:
        """`function`, traced once, and compiled if XLA may take a part as large as `level`."""
        if self.eager:
            return function
        if name not in self.programs:
            self.programs[name] = Traced(function, jit=level is not None and self.jit >= level)
        return self.programs[name]

    def prepared(
        self,
        name: str,
        function: Callable[..., Any],
        level: Jit | None,
        *examples: Any,
        inline: bool = False,
    ) -> Callable[..., Any]:
        """A `program` that is traced now, and runs on the agent's devices from any thread."""
        if inline and name not in self.programs:
            self.programs[name] = Inline(function, jit=False)
        program = self.program(name, function, level)
        if not self.eager:
            program.prepare(*examples)

        def placed(*arguments: Any) -> Any:
            with self._placement.scope():
                return program(*arguments)

        return placed

    def can_call_python(self) -> bool:
        """Whether one XLA program can hold the whole loop, steps of Gymnasium envs included."""
        return self.jit == Jit.LOOP and self._placement.on_host and bridge.available()

    def drop_programs(self) -> None:
        self.programs.clear()
        for drop in self.on_drop:
            drop()

    def run(self, work: Callable[[], _T]) -> _T:
        """Call `work`, and again without XLA if XLA refuses it."""
        try:
            return work()
        except tf.errors.OpError as error:
            if not (self._optional and self.jit and re.search(_COMPILE_FAILURE, error.message)):
                raise
            node = re.search(r"\{\{node ([^}]+)\}\}", error.message)
            warnings.warn(
                f"XLA cannot compile {node[1] if node else 'a part of this agent'}, so training "
                "goes on without it, more slowly. Set jit_compile=False to skip the attempt.",
                stacklevel=4,
            )
        self.drop_programs()
        self.limit_to(Jit.NOTHING)
        return work()
