"""Envs in subprocesses, one each. A child imports neither TensorFlow nor the user's script."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from tfagents_lite.envs.making import Factory
from tfagents_lite.envs.pools import EnvPool, Reply, SerialPool, access_attribute
from tfagents_lite.envs.wrappers import LIFE_LOST, SUCCESS
from tfagents_lite.errors import EnvError, WorkerError
from tfagents_lite.spaces.fields import MASK

_POLL_SECONDS = 0.2
_CLOSE_SECONDS = 2.0
# Schedulers send these to every process of a job. The parent still needs its envs to finish
# the rollout and save, and then closes them itself.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def pickle_factory(factory: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(factory))
    except Exception as error:
        raise EnvError(
            f"The function that makes the env cannot be sent to another process: {error}. "
            "Open files and connections inside the function, not before it."
        ) from error


@contextlib.contextmanager
def _stop_signals_deferred() -> Iterator[None]:
    """A child inherits this, so it is safe until it has set its handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Child:
    def __init__(self, index: int) -> None:
        self.index = index
        self.connection, theirs = multiprocessing.Pipe()
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        # Its own session keeps the terminal's Ctrl-C for the parent to handle.
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tfagents_lite.envs.processes",
                str(theirs.fileno()),
                str(os.getpid()),
            ],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        )
        theirs.close()

    def send(self, message: Any) -> None:
        # If the child is gone, `receive` finds out why.
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def receive(self) -> Reply:
        try:
            while not self.connection.poll(_POLL_SECONDS):
                if self.process.poll() is not None and not self.connection.poll():
                    raise EOFError
            status, reply = self.connection.recv()
        except (EOFError, OSError):
            self.stop(_CLOSE_SECONDS)
            raise WorkerError(
                f"The process of env {self.index} died with exit code {self.process.returncode}."
            ) from None
        if status == "ok":
            return tuple(reply)
        error, trace = reply
        where = WorkerError(f"The process of env {self.index} failed:\n{trace}")
        if error is None:
            raise where
        raise error from where

    def stop(self, patience: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.connection.close()


def _stop_all(children: list[_Child], patience: float = _CLOSE_SECONDS) -> None:
    for child in children:
        child.send(None)
    while children:
        children.pop().stop(patience)


class ProcessPool(EnvPool):
    def __init__(
        self, factory: Factory, size: int, ask_for_mask: bool, changes: Sequence[Any] = ()
    ) -> None:
        if os.name != "posix":
            raise EnvError("subprocess=True needs Linux, macOS or WSL. Use workers=N instead.")
        self.size, self._changes = size, changes
        self._greeting = (list(sys.path), pickle_factory(factory), ask_for_mask)
        self._children: list[_Child] = []
        weakref.finalize(self, _stop_all, self._children)

    def _ask(self, method: str, rows: Sequence[int], arguments: Sequence[Any]) -> list[Reply]:
        try:
            if not self._children:
                with _stop_signals_deferred():
                    self._children.extend(_Child(index) for index in range(self.size))
                for child in self._children:
                    child.send(self._greeting)
                for change in self._changes:
                    self.access(*change)
            for row, argument in zip(rows, arguments, strict=True):
                self._children[row].send(
                    (method, argument, None if self.whole_info else tuple(self.info_keys))
                )
            return [self._children[row].receive() for row in rows]
        except BaseException:
            # Replies may still be on their way, so the next reset starts new processes.
            _stop_all(self._children, 0.05)
            raise

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> list[Reply]:
        return self._ask("reset", rows, seeds)

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> list[Reply]:
        return self._ask("step", rows, actions)

    def access(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        requests = [(kind, name, values[row % len(values)]) for row in range(self.size)]
        replies = self._ask("access", range(self.size), requests)
        for _, error in replies:
            if error is not None:
                raise error
        return [result for result, _ in replies]

    def close(self) -> None:
        _stop_all(self._children)


def _leave_stopping_to_parent() -> None:
    # A handler, since a simulator that the env starts would inherit SIG_IGN.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _restore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _exit_with(parent: int) -> None:
    # An env stuck in a step never sees the pipe close.
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)  # With whatever the env has started.


def _report(error: BaseException) -> tuple[str, Any]:
    try:
        portable: BaseException | None = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = None
    return "error", (portable, "".join(traceback.format_exception(error)))


def _can_send(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def _access(env: Any, request: Any) -> tuple[Any, BaseException | None]:
    """The result, or else the error. A mistake here must not cost the episode in progress."""
    try:
        result = access_attribute(env, *request)
        pickle.dumps(result)
    except Exception as error:
        return None, error if _can_send(error) else EnvError(str(error))
    return result, None


def _serve(connection: Connection) -> None:
    sys.path[:], factory, ask_for_mask = connection.recv()
    pool = SerialPool([pickle.loads(factory)()], ask_for_mask, owned=True)
    _leave_stopping_to_parent()  # Again, since some simulators set handlers of their own.
    try:
        while (request := connection.recv()) is not None:
            method, argument, keys = request
            if method == "access":
                connection.send(("ok", _access(pool.envs[0], argument)))
                continue
            ((*values, info),) = getattr(pool, method)([0], [argument])
            # The rest of `info` may be large, or impossible to send.
            keys = filter(lambda key: _can_send(info[key]), info) if keys is None else keys
            wanted = {key: info[key] for key in (MASK, LIFE_LOST, *SUCCESS, *keys) if key in info}
            connection.send(("ok", (*values, wanted)))
    finally:
        pool.close()


def _main() -> None:
    _leave_stopping_to_parent()
    os.register_at_fork(after_in_child=_restore_signals)
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_with, args=(int(sys.argv[2]),), daemon=True).start()
    try:
        _serve(connection)
    except Exception as error:
        try:
            connection.send(_report(error))
        except OSError:
            sys.exit(1)


if __name__ == "__main__":
    _main()
