"""Carrying each env step from a compiled program to the thread that called `fit`, and back."""

import ctypes
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import bridge
from tfagents_lite.compiling import HOST, inside_xla
from tfagents_lite.errors import UsageError

_CAN_PIN = hasattr(os, "sched_setaffinity")
_current_core = ctypes.PyDLL(None).sched_getcpu if _CAN_PIN else None
# A waiting program locks its variables and one of TensorFlow's threads, which a slow step may need.
# So the program returns after `_WAIT_SECONDS`, and then for a while returns without waiting.
_WAIT_SECONDS, _NO_WAITING_SECONDS = 0.25, 5.0


class Handoff:
    """Lets two threads take turns on one core.

    Waking a thread on an idle core costs several times a small env's step. So both are pinned to
    one core while they sleep, and get their usual cores back when they wake.
    """

    def __init__(self) -> None:
        self._core = (_current_core(),) if _current_core else None

    def exchange(
        self, outbox: SimpleQueue[Any], item: Any, inbox: SimpleQueue[Any], timeout: float | None
    ) -> Any:
        """Send `item`, and wait for the answer."""
        usual = os.sched_getaffinity(0) if self._core else ()
        pinned = self._core is not None and len(usual) > 1 and self._core[0] in usual
        try:
            if pinned and self._core:
                os.sched_setaffinity(0, self._core)
            outbox.put(item)
            return inbox.get(timeout=timeout)
        finally:
            if pinned:
                os.sched_setaffinity(0, usual)


class Relay:
    """Carries each step of a program to `work`, and the float32s that it returns back.

    TensorFlow calls back on threads of its own. So the program is started from a helper thread,
    and the caller's does the steps, unless they may run on `any_thread`. Either way, errors and
    Ctrl-C arise in `run`. An `inline` program runs where it is called, and needs no helper.

    A program works in rounds of `period` steps, and must discard a round in which `call` has said
    to stop. It may then be run again, and gets that round's recorded results in place of new steps.
    """

    def __init__(
        self,
        work: Callable[[np.ndarray], bytes],
        given: tf.TensorSpec,
        size: int,
        period: int | None,
        in_xla: bool,
        any_thread: bool,
        inline: bool = False,
    ) -> None:
        self._work, self._size, self._period, self._any_thread = work, size, period, any_thread
        self._dtype, self._shape = np.dtype(given.dtype.as_numpy_dtype), tuple(given.shape)
        self._in_xla = in_xla
        self._target = bridge.Target(self._answer, given.shape.num_elements() * given.dtype.size)
        with tf.device(HOST):
            self.address = tf.Variable(self._target.number, dtype=tf.int64, trainable=False)
            """By this a program finds the relay, so that the same program can serve another."""
        self._stop, self._go = bytes(4 * size + 4), np.float32(1).tobytes()
        self._no_waiting_until, self._inline = 0.0, inline
        self._reset()

    def _reset(self) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._handoff = Handoff()
        self._failure: BaseException | None = None
        self._answered: list[tuple[bytes, bytes]] = []
        self._caller, self._stopped, self._place = threading.get_ident(), False, 0
        self.rounds = 0
        """How many rounds are complete."""
        self.has_stepped = False
        """Whether `work` has been called in this `run`."""

    def call(self, given: tf.Tensor, running: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One step, as tensor code. `running` starts as 1.0, and becomes 0.0 to say stop."""
        call = bridge.call_in_xla if self._in_xla else bridge.call_in_graph
        with tf.device(HOST):
            result = call(tf.convert_to_tensor(self.address), given, running, self._size + 1)
        values, running = tf.split(result, [self._size, 1])
        return values, tf.reshape(running, [])

    def _step(self, given: bytes) -> bytes:
        self.has_stepped = True
        result = self._work(np.frombuffer(given, self._dtype).reshape(self._shape)) + self._go
        self._answered.append((given, result))
        return result

    def _answer(self, given: bytes) -> bytes:
        """Called on TensorFlow's thread, where no exception may escape."""
        if self._stopped or self._failure is not None:
            return self._stop
        on_caller = threading.get_ident() == self._caller
        if self._inline and not on_caller:  # Not inline after all, so start again with a helper.
            self._inline, self._stopped = False, True
            return self._stop
        here = self._any_thread or on_caller
        try:
            if self._place < len(self._answered):
                result = self._answer_again(given)
            elif here:
                inside_xla.active = self._in_xla
                result = self._step(given)
            else:
                no_waiting = self._no_waiting_until and time.monotonic() < self._no_waiting_until
                timeout = 0 if no_waiting else _WAIT_SECONDS
                result = self._handoff.exchange(self._requests, given, self._replies, timeout)
        except BaseException as error:
            if here or not isinstance(error, queue.Empty):
                self._failure = error
            elif not no_waiting:
                self._no_waiting_until = time.monotonic() + _NO_WAITING_SECONDS
            self._stopped = True
            return self._stop
        finally:
            inside_xla.active = False
        self._place += 1
        if self._place == self._period and result is not self._stop:
            self._answered, self._place = [], 0
            self.rounds += 1
        return result

    def _answer_again(self, given: bytes) -> bytes:
        asked, result = self._answered[self._place]
        if asked != given:
            raise UsageError("An env changed the agent in the middle of a step. Use a callback.")
        return result

    def run(self, program: Callable[[int], Any]) -> Any:
        """Returns the result of `program`, which is given the number of rounds already done."""
        self._reset()
        while True:
            self._replies, self._stopped, self._place = queue.SimpleQueue(), False, 0
            result = self._call(program) if self._inline else self._serve(program)
            if self._failure is not None:
                failure, self._failure = self._failure, None
                raise failure
            if not self._stopped:
                return result

    def _call(self, program: Callable[[int], Any]) -> Any:
        try:
            return program(self.rounds)
        except tf.errors.OpError as error:
            # A signal's handler can run in TensorFlow's own frame, just outside `_answer`.
            if "KeyboardInterrupt" in error.message:
                raise KeyboardInterrupt from None
            if match := re.search(r"SystemExit: (\d*)", error.message):
                raise SystemExit(int(match[1]) if match[1] else None) from None
            raise

    def _serve(self, program: Callable[[int], Any]) -> Any:
        results: list[Any] = [None]
        ended = threading.Event()

        def drive() -> None:
            try:
                results[0] = program(self.rounds)
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                ended.set()
                self._requests.put(None)

        helper = threading.Thread(target=drive, name="tfagents_lite loop")
        try:
            helper.start()
            given = self._requests.get()
            while given is not None:
                given = self._handoff.exchange(
                    self._replies, self._step(given), self._requests, None
                )
        except BaseException as error:
            self._failure = error
            self._replies.put(self._stop)
            if helper.ident is not None:
                ended.wait()
        return results[0]
