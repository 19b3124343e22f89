"""`CPU:1` in a GPU's place, under the rules that a GPU would enforce."""

import contextlib
import functools
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.framework import kernels  # noqa: TID251 - no public API lists kernels

from tests.helpers.agents import train
from tfagents_lite.agent.saving import snapshot

DEVICE = "cpu:1"
# The executor runs these itself.
_NOT_KERNELS = {"Placeholder", "StatefulPartitionedCall", "PartitionedCall"}


@functools.cache
def has_kernel(op, device, types):
    """Whether `op` runs on `device` with `types`, which pairs each type attribute with a dtype."""
    return any(
        kernel.device_type in (device, "DEFAULT")
        and all(
            dtype in rule.allowed_values.list.type
            for rule in kernel.constraint
            for name, dtype in types
            if name == rule.name and rule.allowed_values.list.type
        )
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
    )


@contextlib.contextmanager
def stand_in():
    """A variable of a dtype that a GPU cannot hold lands on the host, as it would there.

    A scatter outside XLA is an error, since a GPU would copy the variable to the host for it.
    """
    kind = type(tf.Variable(0.0))
    scatter = kind.scatter_nd_update

    def checked_scatter(variable, *arguments):
        compiled = not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context()
        assert compiled or devices_of([variable]) == {"CPU:0"}, "This would copy the variable."
        return scatter(variable, *arguments)

    def create(proceed, **arguments):
        variable = proceed(**arguments)
        if has_kernel("VarHandleOp", "GPU", (("dtype", variable.dtype.as_datatype_enum),)):
            return variable
        with tf.device("/device:CPU:0"):
            return proceed(**arguments)

    with (
        tf.variable_creator_scope(create),
        mock.patch.object(kind, "scatter_nd_update", checked_scatter),
    ):
        yield


def nodes_of(program):
    """Each node of a traced program, and whether XLA compiles it."""
    graph = program.concrete.graph.as_graph_def()
    functions = {x.signature.name: x for x in graph.library.function}
    pending = [(graph.node, program.concrete.function_def.attr["_XlaMustCompile"].b)]
    seen = set()
    while pending:
        nodes, compiled = pending.pop()
        for node in nodes:
            yield node, compiled
            for value in node.attr.values():
                for name in {x.name for x in (value.func, *value.list.func)} & functions.keys():
                    inner = compiled or functions[name].attr["_XlaMustCompile"].b
                    if (name, inner) not in seen:
                        seen.add((name, inner))
                        pending.append((functions[name].node_def, inner))


def ops_left_to_the_host(program):
    """The ops that have no kernel on a GPU for their real types."""
    left = set()
    for node, compiled in nodes_of(program):
        types = tuple(sorted((k, x.type) for k, x in node.attr.items() if x.HasField("type")))
        if node.op not in _NOT_KERNELS and not has_kernel(
            node.op, "XLA_GPU_JIT" if compiled else "GPU", types
        ):
            left.add((node.op, *(tf.as_dtype(dtype).name for _, dtype in types)))
    return left


def devices_of(variables):
    plain = (v.value if isinstance(v, keras.Variable) else v for v in variables)
    return {v.device.rpartition("/device:")[2] for v in plain}


def assert_lives_on(device, agent):
    train(agent, 40)
    replay = (
        agent.experience.buffer.variables.values() if hasattr(agent.experience, "buffer") else ()
    )
    state = [x for x in snapshot(agent, False)[1].values() if hasattr(x, "assign")]
    assert devices_of([*state, *replay]) == {device} == {agent.device}
    assert agent.updates > 0
