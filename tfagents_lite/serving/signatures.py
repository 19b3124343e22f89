"""The functions that an export serves, and the checks that they can run on a server."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfagents_lite.errors import ExportError
from tfagents_lite.networks import layers_in
from tfagents_lite.ops import Tensors
from tfagents_lite.policy import Policy
from tfagents_lite.preprocessing import agent_index, encode_column, labelled
from tfagents_lite.serving.card import LIKELIEST, SPACES, ExportSpec
from tfagents_lite.serving.graphs import all_nodes
from tfagents_lite.spaces.fields import AGENT, MASK, Field, MaskField

Endpoint = Callable[..., Tensors]
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def export_spec(policy: Policy) -> ExportSpec:
    """Inputs are float32 wherever that is fine enough, since clients and runtimes expect it."""
    return ExportSpec(policy.task.widened(policy.preprocessor.needing_float64()), policy.memory)


def input_specs(spec: ExportSpec) -> list[tf.TensorSpec]:
    return [
        tf.TensorSpec((None, *shape), kind, name) for name, (kind, shape) in spec.inputs.items()
    ]


def _require(condition: tf.Tensor, message: str) -> Any:
    return tf.debugging.Assert(tf.reduce_all(condition), [message])


def _value_checks(field: Field, values: tf.Tensor) -> list[Any]:
    if field.categories is None:
        finite = values.dtype.is_floating
        return (
            [_require(tf.math.is_finite(values), f"{field.name} is not finite")] if finite else []
        )
    starts, counts = field.categories
    inside = (values >= starts) & (values < starts + counts)
    checks = [_require(inside, f"{field.name} is outside {field.space}")]
    if isinstance(field, MaskField):
        choices = tf.split(values, field.counts.tolist(), axis=1)
        legal = tf.stack([tf.reduce_max(choice, axis=1) for choice in choices])
        checks.append(_require(legal > 0, f"{field.name} allows no action"))
    return checks


def _checked(spec: ExportSpec, inputs: Tensors) -> Tensors:
    """A server does not compare a request with the signature, so the graph must."""
    shaped = {
        name: tf.ensure_shape(inputs[name], (None, *shape), name=f"shape_of_{name}")
        for name, (_, shape) in spec.inputs.items()
    }
    checks = []
    for name, x in shaped.items():
        if name in spec.columns:
            if x.dtype.is_floating:  # NaN is a blank.
                checks.append(_require(~tf.math.is_inf(x), f"{name} is infinite"))
        elif name in spec.fields:
            checks += _value_checks(spec.fields[name], x)
        elif x.dtype.is_floating:
            checks.append(_require(tf.math.is_finite(x), f"{name} is not finite"))
    if len(shaped) > 1:
        rows = tf.stack([tf.shape(x)[0] for x in shaped.values()])
        checks.append(_require(tf.equal(rows, rows[0]), "the inputs differ in batch size"))
    with tf.control_dependencies(checks):
        return {name: tf.identity(x) for name, x in shaped.items()}


def _fresh_key() -> tf.Tensor:
    # The raw op, since `tf.random` would freeze the exporter's global seed into every replica.
    bounds = {"minval": tf.int32.min, "maxval": tf.int32.max}
    return tf.raw_ops.RandomUniformInt(shape=[2], seed=0, seed2=0, **bounds)


def _serve(
    policy: Policy, spec: ExportSpec, signature: str, checked: bool, *inputs: tf.Tensor
) -> Tensors:
    head = policy.head
    values = dict(zip(spec.inputs, inputs, strict=True))
    values = _checked(spec, values) if checked else values
    values |= {name: encode_column(x, values[name]) for name, x in spec.columns.items()}
    fields = {f.name: tf.cast(values.pop(name), f.dtype) for name, f in spec.fields.items()}
    if (agent := spec.task.agent) is not None:
        fields[AGENT] = tf.cast(agent_index(agent, values.pop(AGENT)), agent.dtype)
    if spec.mask_parts:
        fields[MASK] = tf.concat([fields.pop(part.name) for part in spec.mask_parts], axis=1)
    output, core = policy.output_of(fields | policy.state_field(**values))
    if checked:
        with tf.control_dependencies(
            [_require(tf.math.is_finite(output), "the policy overflowed on this input")]
        ):
            output = tf.identity(output)
    if signature == "details":
        return labelled(spec.rows, policy.details(fields, output, core))
    mask, more = policy.mask_for_play(fields, output), {}
    if signature == "sample":
        action = head.sample(output, mask, head.noise([tf.shape(output)[0]], _fresh_key()))
        if head.serves_probability:
            more["probability"] = head.probability(output, mask, action)
    else:
        action = head.best(output, mask)
    return labelled(spec.rows, policy.export_outputs(action, core)) | more


def endpoints(policy: Policy, checked: bool) -> dict[str, Endpoint]:
    """Without `checked`, only what LiteRT's built-in ops can do: no checks and no sampling."""
    kinds = {"serving_default": LIKELIEST, "details": "details"}
    if checked and policy.head.stochastic:
        kinds["sample"] = "sample"
        if policy.mixes:
            kinds |= {"serving_default": "sample", LIKELIEST: LIKELIEST}
    spec = export_spec(policy)

    def endpoint(name: str) -> Endpoint:
        serve = functools.partial(_serve, policy, spec, name, checked)
        return lambda *inputs: serve(*inputs)

    def spaces(*inputs: tf.Tensor) -> Tensors:
        # One for each row, as a server that batches requests needs.
        return {SPACES: tf.fill(tf.shape(inputs[0])[:1], json.dumps(spec.describe()))}

    served = {name: endpoint(kind) for name, kind in kinds.items()}
    return served | ({SPACES: spaces} if checked and spec.tells_spaces else {})


def layer_of_node(policy: Policy, node_name: str) -> str:
    names = {layer.name for layer in layers_in(policy)}
    for scope in reversed(node_name.split("/")[:-1]):
        # TensorFlow numbers a scope that it has seen before.
        for name in (re.sub(r"_\d+$", "", scope), scope):
            if name in names:
                return f"The layer {name!r}"
    return f"The op {node_name!r}"


def require_portable(policy: Policy, function: Any) -> None:
    graph = function.get_concrete_function().graph.as_graph_def()
    library = {f.signature.name: f for f in graph.library.function}

    def need(node: Any) -> str | None:
        if node.op in _PYTHON_OPS:
            return "calls back into Python, which a server does not have. Use TensorFlow ops"
        called = [library[a.func.name] for a in node.attr.values() if a.func.name in library]
        if any(
            "_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b for x in [node, *called]
        ):
            return (
                "needs XLA, which a stock server has switched off and other runtimes lack. Drop "
                "jit_compile, and avoid grouped or channels-first convolutions"
            )
        return next(filter(None, (need(inner) for f in called for inner in f.node_def)), None)

    for node in all_nodes(graph):
        if problem := need(node):
            raise ExportError(f"{layer_of_node(policy, node.name)} {problem}.")
