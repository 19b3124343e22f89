"""What an algorithm's `build` works with: making networks from the settings, and checking them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.heads import Greedy, GreedyClipped, Head
from tfagents_lite.models import ModelSource, build_model, full_precision, target_of
from tfagents_lite.networks import Chain, WithAgent
from tfagents_lite.policy import ActorColumn, Policy
from tfagents_lite.preprocessing import Preprocessor
from tfagents_lite.recurrent import Recurrent, Sequences, default_cell, own_cell
from tfagents_lite.settings import AgentSettings
from tfagents_lite.spaces.fields import InfoColumn
from tfagents_lite.spaces.task import Task

Reusable: TypeAlias = Mapping[tuple[Hashable, int], Any]

# An output counts as unbounded if a `_HUGE` weight or input takes it past `_UNBOUNDED`.
_HUGE, _UNBOUNDED = 1e12, 1e6
_BIAS_TRIALS = 32
_RESHAPING = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims")
_SCALING = ("Mul", "RealDiv", "AddV2", "Sub", "Neg")
_BOUNDING = {
    op: op.lower()
    for op in ("Tanh", "Sigmoid", "Softmax", "Softplus", "Softsign", "Relu", "Relu6", "Elu", "Selu")
} | {"Exp": "exp", "LogSoftmax": "log_softmax", "Maximum": "a clip", "Minimum": "a clip"}
# A function that reaches this on both sides covers the range of tanh.
_WHOLE_RANGE = 0.999


class Builder:
    def __init__(
        self,
        settings: AgentSettings,
        task: Task,
        reusable: Reusable,
        checked: Collection[str],
        loaded: bool,
    ) -> None:
        """`reusable` is what an earlier builder `made`. `checked` names the settings whose models
        must have unbounded outputs. A `loaded` agent opens even if they do not.
        """
        self._settings, self.reusable = settings, reusable
        self._checked, self._loaded = checked, loaded
        self.made: dict[tuple[Hashable, int], Any] = {}
        self.given: dict[str, keras.Layer] = {}
        """The first model made from each setting that the user gave."""
        self.problem: str | None = None
        """Why a loaded agent, which can still act, cannot be trained with its models."""
        self.open = False
        """Whether the algorithm may assign its networks and parts now."""
        self.attributes: set[str] = set()
        """The agent's attributes that `build` has set."""
        self.trainable_flags: list[tuple[keras.Layer | keras.Variable, bool]] | None = None
        """Each layer and weight with its flag, as of when the optimizers were last made."""
        self.info_columns: dict[str, InfoColumn] = {}
        self.actor_columns: dict[str, ActorColumn] = {}
        self._origins: dict[int, tuple[str, ModelSource, Any]] = {}
        self._features: tf.Tensor | None = None
        takes_reward = settings.has_memory and "reward" in settings.memory_inputs
        how = (settings.normalize_observations, settings.unit_free, takes_reward)
        self.preprocessor: Preprocessor = self.once(
            "preprocessor", lambda: Preprocessor(task, *how)
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        before, self.open = self.open, True
        try:
            yield
        finally:
            self.open = before

    def require_new_column(self, name: str) -> None:
        if not self.open or self.attributes:
            raise UsageError("A column can only be added in build.")
        if not isinstance(name, str) or name in ("", "state") or name.startswith("_"):
            raise UsageError(
                f"A column's name is text, but not 'state' and with no leading _. Got {name!r}."
            )
        if name in self.info_columns or name in self.actor_columns:
            raise UsageError(f"This agent already has a column {name!r}.")

    def once(self, name: Hashable, make: Callable[[], Any]) -> Any:
        """The result of `make`. Under `configure`, the object that it gave before."""
        key = (name, sum(made == name for made, _ in self.made))
        self.made[key] = self.reusable[key] if key in self.reusable else make()
        return self.made[key]

    @property
    def features(self) -> tf.Tensor:
        """A batch of the encoder's output."""
        if self._features is None:
            raise UsageError("Call make_encoder first, since other networks take its features.")
        return self._features

    def encoder(self, trunk: ModelSource | None) -> keras.Layer:
        fields = self.preprocessor.task.zeros(3)
        example = self.preprocessor.apply_to_observation(fields)
        options = self._settings.encoder_options()
        default = functools.partial(self.preprocessor.default_encoder, **options)
        encoder = inner = self.network("encoder", default, example)
        if self.preprocessor.task.agent:
            example = self.preprocessor.apply(fields)
            encoder = self.once("agent_id", lambda: WithAgent(inner))
            self._origins[id(encoder)] = ("encoder", encoder, example)
        if trunk is not None:
            first, features = encoder, encoder(example, training=False)
            encoder = self.once(
                "trunk", lambda: Chain(first, build_model("trunk", trunk, features))
            )
            self._origins[id(encoder)] = ("encoder", encoder, example)
        self._features = tf.cast(encoder(example, training=False), tf.float32)
        return self._with_memory(encoder, example) if self._settings.has_memory else encoder

    def _with_memory(self, encoder: keras.Layer, example: Any) -> Recurrent:
        settings, inputs = self._settings, self._settings.memory_inputs
        action_size = self.preprocessor.task.actions.feature_size * ("action" in inputs)

        def make() -> Recurrent:
            given = settings.memory
            width = self.features.shape[1] + action_size + ("reward" in inputs)
            if isinstance(given, str):
                assert settings.memory_units is not None
                cell = default_cell(given, settings.memory_units, width)
            else:
                made = given if isinstance(given, keras.Layer) else given()
                cell = own_cell(made, width)
            return Recurrent(encoder, cell, action_size, "reward" in inputs)

        model: Recurrent = self.once("memory", make)
        if callable(settings.memory):
            self.given.setdefault("memory", model.cell)
        rows = len(self.features)
        steps = Sequences(example, tf.zeros((rows, model.state_size)), tf.ones((rows, 1)))
        self._features = build_model("memory", model, steps)(steps)
        self._origins[id(model)] = ("encoder", model, steps)
        return model

    def network(
        self, name: str, default: ModelSource, inputs: Any, sizes: Sequence[int] = ()
    ) -> keras.Layer:
        given = getattr(self._settings, name, None)
        source = default if given is None else given
        model = self.once(name, lambda: build_model(name, source, inputs, sizes))
        self._origins[id(model)] = (name, source, inputs)
        if given is not None:
            self.given.setdefault(name, model)
        return model

    def checked_network(
        self,
        name: str,
        default: ModelSource,
        outputs: Head | Sequence[int],
        action_size: int | None,
        more_features: int,
    ) -> keras.Layer:
        """As `Agent.make_network`."""
        inputs = features = tf.pad(self.features, [[0, 0], [0, more_features]])
        if action_size is not None:
            inputs = [features, tf.zeros((features.shape[0], action_size))]
        sizes = [outputs.size] if isinstance(outputs, Head) else outputs
        model = self.network(name, default, inputs, sizes)
        known = isinstance(outputs, Head) or name in self._checked
        reused = any(model is x for x in self.reusable.values())
        if known and name in self.given and (self._loaded or not reused):
            problem = output_problem(name, model, inputs, outputs)
            if problem and not self._loaded:
                raise SettingsError(problem)
            self.problem = self.problem or problem
        return model

    def twin(self, model: keras.Layer, agent: str) -> keras.Layer:
        if id(model) not in self._origins:
            raise UsageError("make_twin needs a model from make_network.")
        name, source, inputs = self._origins[id(model)]
        twin = self.network(name, source, inputs)
        pairs = zip(model.trainable_weights, twin.trainable_weights, strict=False)
        if all(tf.reduce_all(tf.equal(a, b)) for a, b in pairs):
            raise SettingsError(
                f"{agent} needs two {name}s that start different. Give {name} as a function "
                "that builds a new model each time, with unseeded initializers."
            )
        return twin

    def target(self, model: keras.Layer) -> keras.Layer:
        if not model.built:
            raise UsageError("make_target needs a model that has been built or called.")
        name, source, inputs = self._origins.get(id(model), ("model", model, None))
        if id(model) not in self._origins:
            return target_of(name, model, source, inputs)
        return self.once(f"target_{name}", lambda: target_of(name, model, source, inputs))

    def policy(self, encoder: keras.Layer, network: keras.Layer, head: Head) -> Policy:
        if self._settings.has_memory and not isinstance(encoder, Recurrent):
            raise SettingsError("memory needs a policy whose encoder is from make_encoder.")
        key = ("policy", id(encoder), id(network), id(type(head)), repr(head.get_config()))
        policy: Policy = self.once(key, lambda: Policy(self.preprocessor, encoder, network, head))
        return policy


def _extreme_trials(model: keras.Layer, inputs: Any) -> Iterator[tuple[list[Any], Any]]:
    """Pairs of replaced weights and inputs, with some of them huge. The last layer comes first."""
    generator = np.random.default_rng(0)

    def noise(like: Any, size: float) -> tf.Tensor:
        return tf.cast(size * generator.normal(size=tuple(like.shape)), like.dtype)

    varied = tf.nest.map_structure(lambda x: noise(x, 1.0), inputs)
    weights = [w for w in reversed(model.weights) if tf.as_dtype(w.dtype).is_floating]
    yield [], inputs
    for weight in weights:
        value = noise(weight, _HUGE)
        for given in (inputs, varied):
            yield from (([(weight, x)], given) for x in (value, -value))
    for sign in (1, -1):
        yield [], tf.nest.map_structure(lambda x, sign=sign: sign * _HUGE * x, varied)
    # The minimum of several branches is huge only if all are, so set all biases at once.
    biases = [weight for weight in weights if len(weight.shape) < 2]
    for _ in range(_BIAS_TRIALS):
        yield [(bias, noise(bias, _HUGE)) for bias in biases], varied


def output_limits(model: keras.Layer, inputs: Any, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and the maximum of each of the first `columns` outputs, infinite if unbounded.

    The model is run with huge weights, so any activation is found, however it is written.
    """
    low, high = np.full(columns, np.inf), np.full(columns, -np.inf)
    with full_precision(model):
        for weights, given in _extreme_trials(model, inputs):
            try:
                with keras.StatelessScope(weights):
                    output = model(given, training=False)
            except tf.errors.InvalidArgumentError:  # The model checks its own values.
                continue
            rows = tf.cast(output, tf.float32).numpy()[:, :columns]
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
            if (low < -_UNBOUNDED).all() and (high > _UNBOUNDED).all():
                break
    # Where all were NaN, nothing is known.
    low[(low < -_UNBOUNDED) | (low == np.inf)] = -np.inf
    high[(high > _UNBOUNDED) | (high == -np.inf)] = np.inf
    return low, high


def last_activation(model: keras.Layer, inputs: Any) -> str | None:
    """The name of the function that bounds the model's output, if it is a well-known one."""
    traced = tf.function(lambda: model(inputs, training=False), autograph=False)
    operation = traced.get_concrete_function().graph.outputs[0].op
    while True:
        varying = [x.op for x in operation.inputs if x.op.type != "Const"]
        if operation.type in _RESHAPING or (operation.type in _SCALING and len(varying) == 1):
            operation = operation.inputs[0].op if operation.type in _RESHAPING else varying[0]
        else:
            return _BOUNDING.get(operation.type)


def _harmless(outputs: Head | Sequence[int], logits: bool) -> list[Sequence[str]]:
    """For each output that has to be checked, the last activations that do no harm."""
    if isinstance(outputs, GreedyClipped):
        return _harmless(outputs.choices, logits) + _harmless(outputs.levels, logits)
    if not isinstance(outputs, Head):
        # A longer output adds log deviations, which may be clipped, so those are not checked.
        return [("log_softmax",) * logits] * min(outputs)
    logits = isinstance(outputs, Greedy) and not outputs.actions.binary
    return [(*outputs.harmless_activations, *("log_softmax",) * logits)] * outputs.size


def output_problem(
    name: str, model: keras.Layer, inputs: Any, outputs: Head | Sequence[int]
) -> str | None:
    """What to tell the user, if `model` cannot give all the values that the agent needs."""
    # A critic with several outputs gives the logits of a distribution.
    logits = name == "critic" and not isinstance(outputs, Head) and min(outputs) > 1
    harmless = _harmless(outputs, logits)
    low, high = output_limits(model, inputs, len(harmless))
    bounded = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
    last = last_activation(model, inputs) if len(bounded) else None
    for column in bounded:
        # Where tanh is allowed, so is any function of its range, but not a scaled-down tanh.
        spans = low[column] <= -_WHOLE_RANGE and high[column] >= _WHOLE_RANGE
        allowed = harmless[column]
        if not ((spans and "tanh" in allowed) or (last != "tanh" and last in allowed)):
            return (
                f"The {name} ends in {last or 'a bounded function'}, which keeps its output "
                f"between {low[column]:.2g} and {high[column]:.2g}, so it cannot learn what it "
                "has to. End it in a linear layer: the agent adds any softmax, squashing and "
                "scaling itself."
            )
    return None
