"""Carrying each env step from a compiled program to the thread that called `fit`, and back."""

import ctypes
import functools
import os
import re
import statistics
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import bridge
from tfagents_lite.compiling import HOST, inside_xla
from tfagents_lite.errors import UsageError

STOP, GO, UNDER_WAY = 0.0, 1.0, 2.0
_CAN_PIN = hasattr(os, "sched_setaffinity")
_current_core = ctypes.PyDLL(None).sched_getcpu if _CAN_PIN else None
# A waiting program locks its variables and one of TensorFlow's threads, which the step may need. So
# it returns after `_WAIT_SECONDS`. For `_WARY_SECONDS` after that it returns sooner: once it has
# waited `_PATIENCE` times as long as returning and catching up again would take.
_WAIT_SECONDS, _WARY_SECONDS, _PATIENCE = 0.25, 5.0, 20
# A quicker step is not worth a second call and waking another core.
_WORTH_OVERLAPPING = 120e-6
# Of every `_TRIAL_PERIOD` exchanges, the first try pinning and the next as many try without.
_TRIALS, _TRIAL_PERIOD = 16, 8192


class Handoff:
    """Lets two threads take turns, in the way that is quicker on this machine.

    On some, waking a thread on an idle core costs several times a small env's step. There both are
    pinned to one core while they sleep, and get their usual cores back when they wake. On others
    each does better to keep a core, and its caches, to itself.
    """

    def __init__(self) -> None:
        self._core: int | None = None
        self._count, self._delays = 0, [0.0] * (2 * _TRIALS)

    def exchange(
        self, outbox: SimpleQueue[Any], item: Any, inbox: SimpleQueue[Any], timeout: float | None
    ) -> Any:
        """Send `item`, and wait for the answer."""
        core = self._core
        if core is None or core not in (usual := os.sched_getaffinity(0)):
            outbox.put(item)
            return inbox.get(True, timeout)
        try:
            os.sched_setaffinity(0, (core,))
            outbox.put(item)
            return inbox.get(True, timeout)
        finally:
            os.sched_setaffinity(0, usual)

    def note(self, delay: float) -> None:
        """Take in by how much an exchange lasted longer than its work."""
        trial, self._count = self._count, (self._count + 1) % _TRIAL_PERIOD
        if trial < 2 * _TRIALS and _current_core is not None:
            self._delays[trial] = delay
            pin = trial < _TRIALS - 1
            if trial == 2 * _TRIALS - 1:
                delays = self._delays
                pin = statistics.median(delays[:_TRIALS]) < statistics.median(delays[_TRIALS:])
            self._core = (_current_core() if self._core is None else self._core) if pin else None

    def stay_apart(self) -> None:
        """For threads that work at the same time."""
        self._core, self._count = None, 2 * _TRIALS


class Relay:
    """Carries each step of a program to `work`, and the float32s that it returns back.

    TensorFlow calls back on threads of its own. So the program is started from a helper thread,
    and the caller's does the steps, unless they may run on `any_thread`. Either way, errors and
    Ctrl-C arise in `run`. An `inline` program runs where it is called, and needs no helper.

    A program works in rounds of `period` steps, and must discard a round in which `call` has said
    `STOP`. It may then be run again, and gets that round's recorded results in place of new steps.
    """

    def __init__(
        self,
        work: Callable[[bytes], bytes],
        given: tf.TensorSpec,
        sizes: Sequence[int],
        period: int,
        in_xla: bool,
        any_thread: bool,
        owner: object,
        inline: bool = False,
    ) -> None:
        """`sizes` has how many values each kind of `call` gets back."""
        self._work, self._sizes, self._any_thread = work, sizes, any_thread
        self._owner = owner
        self._in_xla, self._inline, self._last = in_xla, inline, period - 1
        self._go = np.float32(GO).tobytes()
        self._stop, self._under_way = (
            bytes(4 * sizes[0]) + np.float32(x).tobytes() for x in (STOP, UNDER_WAY)
        )
        answers: list[Any] = [self._answer]
        answers += [functools.partial(self._answer_of, size) for size in sizes[1:]]
        taken = given.shape.num_elements() * given.dtype.size
        self._targets = [bridge.Target(answer, taken) for answer in answers]
        with tf.device(HOST):
            self.addresses = [tf.Variable(x.number, False, dtype=tf.int64) for x in self._targets]
            """By these a program finds the relay, so that the same program can serve another."""
        self._handoff, self._wary_until = Handoff(), 0.0
        # Seconds: of the last step, of a typical one, and of catching up with one that is recorded.
        self._took, self._usual, self._catching_up = 0.0, 0.0, 1e-4
        self.may_overlap = False
        """Whether a round's last `call` may say `UNDER_WAY`. One more then gives its result."""
        self._reset()

    def _reset(self) -> None:
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._replies: SimpleQueue[bytes] = SimpleQueue()
        self._failure: BaseException | None = None
        self._answered: list[tuple[bytes, bytes]] = []
        self._caller, self._stopped, self._place = threading.get_ident(), False, 0
        self._began = perf_counter()
        self.rounds = 0
        """How many rounds are complete."""
        self.has_stepped = False
        """Whether `work` has been called in this `run`."""
        self.owes_result = False
        """Whether the next `call` gives the result of a step that was `UNDER_WAY`."""

    def call(
        self, given: tf.Tensor, after: tf.Tensor, kind: int = 0
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """One step, as tensor code: its values, and `GO`, `STOP` or `UNDER_WAY`.

        It waits for the float32 `after`, such as the last call's signal.
        """
        call = bridge.call_in_xla if self._in_xla else bridge.call_in_graph
        with tf.device(HOST):
            address = tf.convert_to_tensor(self.addresses[kind])
            result = call(address, given, after, self._sizes[kind] + 1)
        values, signal = tf.split(result, [self._sizes[kind], 1])
        return values, tf.reshape(signal, [])

    def _step(self, given: bytes) -> bytes:
        self.has_stepped, began = True, perf_counter()
        result = self._work(given) + self._go
        self._took = perf_counter() - began
        self._usual += 0.1 * (min(self._took, 4 * _WORTH_OVERLAPPING) - self._usual)
        self._answered.append((given, result))
        return result

    def _answer(self, given: bytes) -> bytes:
        """Called on TensorFlow's thread, where no exception may escape."""
        if self._stopped:
            return self._stop
        try:
            if self.owes_result:
                result = self._await(None)
            elif self._place < len(self._answered):
                result = self._answer_again(given)
            elif self._inline:
                result = self._step_inline(given)
            elif (
                self._usual > _WORTH_OVERLAPPING and self.may_overlap and self._place == self._last
            ):
                self._handoff.stay_apart()
                self.owes_result = True
                self._requests.put(given)
                return self._under_way
            elif self._any_thread:
                inside_xla.active = self._in_xla
                try:
                    result = self._step(given)
                finally:
                    inside_xla.active = False
            else:
                result = self._await(given)
        except BaseException as error:
            self._failure, result = error, self._stop
        if result is self._stop:
            self._stopped = True
        elif self._place == self._last:
            self._answered, self._place, self.owes_result = [], 0, False
            self.rounds += 1
        else:
            self._place += 1
        return result

    def _answer_of(self, size: int, given: bytes) -> bytes:
        result = self._answer(given)
        return bytes(4 * size) + result[-4:] if result is self._stop else result

    def _step_inline(self, given: bytes) -> bytes:
        if self._any_thread or threading.get_ident() == self._caller:
            return self._step(given)
        self._inline = False  # It is not inline after all, so start again with a helper.
        return self._stop

    def _await(self, request: bytes | None) -> bytes:
        """The result of a step on the caller's thread, which a `request` starts."""
        began, timeout = perf_counter(), _WAIT_SECONDS
        if wary := began < self._wary_until:
            timeout = min(timeout, _PATIENCE * self._catching_up * (self._place + 1))
        try:
            if request is None:
                return self._replies.get(True, timeout)
            result: bytes = self._handoff.exchange(self._requests, request, self._replies, timeout)
        except Empty:
            if not wary:
                self._wary_until = perf_counter() + _WARY_SECONDS
            return self._stop
        self._handoff.note(perf_counter() - began - self._took)
        return result

    def _answer_again(self, given: bytes) -> bytes:
        asked, result = self._answered[self._place]
        if asked != given:
            raise UsageError("An env changed the agent in the middle of a step. Use a callback.")
        self._catching_up = (perf_counter() - self._began) / (self._place + 1)
        return result

    def run(self, program: Callable[[], Any]) -> Any:
        """Call `program` until it returns without having been stopped, and return its result."""
        self._reset()
        while True:
            result = self._call(program) if self._inline else self._serve(program)
            if self._failure is not None:
                failure, self._failure = self._failure, None
                raise failure
            if not self._stopped:
                return result
            self._replies, self._stopped, self._began = SimpleQueue(), False, perf_counter()
            if self.owes_result:
                self._replies.put(self._answered[-1][1])
            else:
                self._place = 0

    def _call(self, program: Callable[[], Any]) -> Any:
        try:
            return program()
        except tf.errors.OpError as error:
            # A signal's handler can run in TensorFlow's own frame, just outside `_answer`.
            if "KeyboardInterrupt" in error.message:
                raise KeyboardInterrupt from None
            if match := re.search(r"SystemExit: (\d*)", error.message):
                raise SystemExit(int(match[1]) if match[1] else None) from None
            raise

    def _serve(self, program: Callable[[], Any]) -> Any:
        results: list[Any] = [None]
        ended = threading.Event()

        def drive() -> None:
            try:
                results[0] = program()
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                ended.set()
                self._requests.put(None)

        helper = threading.Thread(target=drive, name="tfagents_lite loop")
        outer = inside_xla.waiting
        inside_xla.waiting = self._owner, lambda: self._replies.put(self._stop)
        try:
            helper.start()
            given = self._requests.get()
            while given is not None:
                given = self._handoff.exchange(
                    self._replies, self._step(given), self._requests, None
                )
        except BaseException as error:
            self._failure, self._stopped = error, True
            self._replies.put(self._stop)
            if helper.ident is not None:
                ended.wait()
        finally:
            inside_xla.waiting = outer
        return results[0]
