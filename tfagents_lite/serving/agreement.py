"""Comparing an export with the live policy."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfagents_lite.errors import ExportError
from tfagents_lite.policies.policy import Policy
from tfagents_lite.serving.signatures import wire_of
from tfagents_lite.spaces.task import Arrays

Run = Callable[[str, Arrays], Arrays]
_NUDGES = 32


def _slack(values: np.ndarray) -> float:
    return 1e-3 * float(np.abs(values[np.abs(values) < 1e38]).max(initial=0.0)) + 1e-5


def _firm(policy: Policy, fields: Arrays, output: np.ndarray, name: str) -> np.ndarray:
    """Which integers of the action `name` are no near tie, that rounding could have tipped."""
    noise = np.random.default_rng(0).uniform(-1, 1, (_NUDGES, *output.shape))
    noise[0] = 0
    nudged = np.concatenate(output + _slack(output) * noise).astype(np.float32)
    repeated = {key: tf.concat([x] * _NUDGES, axis=0) for key, x in fields.items()}
    details = policy.details(repeated, tf.constant(nudged), policy.output_of(repeated)[1])
    actions = np.stack(np.split(details[name], _NUDGES))
    return np.asarray((actions == actions[0]).all(axis=0))


def require_agreement(policy: Policy, run: Run, fields: Arrays) -> None:
    """The export must match the live policy, on a batch and on one of its rows alone."""
    tensors = tf.nest.map_structure(tf.constant, fields)
    output, core = policy.output_of(tensors)
    live = {name: np.asarray(x) for name, x in policy.details(tensors, output, core).items()}
    wire = wire_of(policy)
    sent = wire.send(fields)
    whole, alone = run("details", sent), run("details", {k: x[-1:] for k, x in sent.items()})
    again = run("serving_default", sent)
    if not all(np.allclose(again[x], whole[x], rtol=1e-4, atol=1e-4) for x in wire.outputs):
        raise ExportError("The policy gives another action each time it is called.")

    def differs(name: str, found: np.ndarray, rows: slice) -> bool:
        expected = live[name]
        if found.shape != expected[rows].shape:
            return True
        if name in wire.outputs and expected.dtype.kind != "f":
            firm = _firm(policy, fields, np.asarray(output), name)
            return bool(((found != expected[rows]) & firm[rows]).any())
        return not np.allclose(found, expected[rows], rtol=0, atol=_slack(expected))

    for name in live:
        if differs(name, whole[name], slice(None)):
            raise ExportError(
                f"The export's {name} differs from the live policy's. Is a layer random?"
            )
        if differs(name, alone[name], slice(-1, None)):
            raise ExportError(
                f"A row's {name} depends on the rest of its batch, which a server mixes from many "
                "clients. Is a layer stuck in training mode?"
            )
