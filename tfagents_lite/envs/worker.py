"""The entry point of an env's subprocess. It never imports TensorFlow or the user's script."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from tfagents_lite.envs.making import Stepper
from tfagents_lite.envs.wrappers import LIFE_LOST, SUCCESS
from tfagents_lite.errors import EnvError
from tfagents_lite.spaces.fields import MASK

# Schedulers send these to every process of a job. The parent still needs its envs to finish
# the rollout and save, and then closes them itself.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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


def _access(stepper: Stepper, request: Any) -> tuple[Any, BaseException | None]:
    """The result, or else the error. A mistake here must not cost the episode in progress."""
    try:
        result = stepper.access(request)
        pickle.dumps(result)
    except Exception as error:
        return None, error if _can_send(error) else EnvError(str(error))
    return result, None


def serve(connection: Connection) -> None:
    sys.path[:], recipe, ask_for_mask = connection.recv()
    stepper = Stepper(pickle.loads(recipe)(), ask_for_mask)
    _leave_stopping_to_parent()  # Again, since some simulators set handlers of their own.
    try:
        while (request := connection.recv()) is not None:
            method, argument, keys = request
            if method == "access":
                connection.send(("ok", _access(stepper, argument)))
                continue
            *values, info = getattr(stepper, method)(argument)
            # The rest of `info` may be large, or impossible to send.
            keys = filter(lambda key: _can_send(info[key]), info) if keys is None else keys
            wanted = {key: info[key] for key in (MASK, LIFE_LOST, *SUCCESS, *keys) if key in info}
            connection.send(("ok", (*values, wanted)))
    finally:
        getattr(stepper.env, "close", lambda: None)()


def main() -> None:
    _leave_stopping_to_parent()
    os.register_at_fork(after_in_child=_restore_signals)
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_with, args=(int(sys.argv[2]),), daemon=True).start()
    try:
        serve(connection)
    except Exception as error:
        try:
            connection.send(_report(error))
        except OSError:
            sys.exit(1)


if __name__ == "__main__":
    main()
