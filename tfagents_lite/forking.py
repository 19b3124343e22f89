"""Refusing to run TensorFlow in a forked process, where it would wait for threads that are gone."""

import os
import sys

from tfagents_lite.errors import UsageError

# Whether the package has run TensorFlow here, and whether anything had before a fork.
_used = _forked = False


def require_own_threads() -> None:
    """Call before running anything in TensorFlow."""
    global _used
    if _forked:
        raise UsageError(
            "This process was forked from one that had used TensorFlow, whose threads do not "
            "survive a fork, so it would hang. Spawn it instead, as with "
            "multiprocessing.get_context('spawn'), or fork before TensorFlow is first used."
        )
    _used = True


def _tensorflow_has_started() -> bool:
    """Its only public sign of that is to refuse a new number of threads."""
    config = getattr(sys.modules.get("tensorflow"), "config", None)
    if config is None:
        return False
    threads = config.threading.get_inter_op_parallelism_threads()
    try:
        config.threading.set_inter_op_parallelism_threads(threads + 1)
    except RuntimeError:
        return True
    config.threading.set_inter_op_parallelism_threads(threads)
    return False


def _after_fork() -> None:
    global _forked
    _forked = _used or _tensorflow_has_started()


def watch_for_forks() -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_after_fork)
