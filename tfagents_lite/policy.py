"""The model that turns a raw observation into an action, and the actor that plays it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.checkpoints import upgrade
from tfagents_lite.errors import FormatError, SpaceError, UsageError
from tfagents_lite.exploration import Exploration
from tfagents_lite.heads import Categorical, Head, QValues, action_features, split_action
from tfagents_lite.models import has_convolution
from tfagents_lite.networks import serializable
from tfagents_lite.ops import Tensors, mask_values, stream_key
from tfagents_lite.preprocessing import Preprocessor, agent_index, encode_column, labelled
from tfagents_lite.programs import ArrayCalls
from tfagents_lite.recurrent import Recurrent
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.rows import find_columns
from tfagents_lite.spaces.task import NEXT_STATE, STATE, Arrays, Memory

# From the network's output, the mask and the action taken, to a value for each row.
ActorColumn: TypeAlias = Callable[[tf.Tensor, tf.Tensor | None, tf.Tensor], tf.Tensor]
# In an actor's results, a column's name follows this.
_COLUMN = "column/"

_EXAMPLE_ROWS = 3


@serializable
class Policy(keras.Model):
    """A preprocessor, an encoder, a network and a head. `Agent.make_policy` makes one.

    Calling it on raw observations gives the dict of an export's `details` signature. Its methods
    take `fields`: one batch per leaf of the observation, by the export's input names.
    With memory they also hold the state, as in `zeros`.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        encoder: keras.Layer,
        network: keras.Layer,
        head: Head,
        network_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.autocast = False  # Keras would round float64 observations before they are centred.
        self.preprocessor, self.encoder, self.network = preprocessor, encoder, network
        self.head, self.task = head, preprocessor.task
        # While Keras loads a file, the networks cannot be called yet.
        self._network_size = network_size or self.output_of(self.zeros(1))[0].shape[1]
        head.build(self._add_head_weight, self._network_size)
        self.built = True

    def _add_head_weight(self, *arguments: Any, **options: Any) -> keras.Variable:
        self.head.weights.append(self.add_weight(*arguments, **options))
        return self.head.weights[-1]

    @property
    def memory(self) -> Memory | None:
        """The `size` of its state and whether it `takes_reward`, or None without memory."""
        core = self.encoder
        return Memory(core.state_size, core.takes_reward) if isinstance(core, Recurrent) else None

    @property
    def mixes(self) -> bool:
        """Whether it samples by default, since an opponent would exploit its likeliest action."""
        return self.task.competitive and self.head.stochastic

    def zeros(self, count: int) -> Arrays:
        """Valid fields for `count` rows at an episode's start."""
        return self.task.zeros(count) | ({STATE: self.memory.zeros(count)} if self.memory else {})

    def features_of(self, fields: Tensors) -> tuple[tf.Tensor, Any]:
        """The encoder's features, and the recurrent core's next state or else `()`."""
        observation = self.preprocessor.apply(fields)
        if not isinstance(self.encoder, Recurrent):
            return self.encoder(observation, training=False), ()
        return self.encoder.step(observation, self.preprocessor.apply_to_state(fields[STATE]))

    def output_of(self, fields: Tensors) -> tuple[tf.Tensor, Any]:
        """The network's output, and the recurrent core's next state or else `()`."""
        features, core = self.features_of(fields)
        return tf.cast(self.network(features, training=False), tf.float32), core

    def results(self, action: tf.Tensor, core: Any) -> Tensors:
        """The `action` for the env and any `next_state`, from one as the agent holds it."""
        sent, memory = self.head.to_env(action), self.memory
        if memory is None:
            return {"action": sent}
        state = [core]
        if self.encoder.action_size:
            state.append(action_features(self.task.actions, sent))
        if memory.takes_reward:
            state.append(tf.zeros_like(core[:, :1]))
        return {"action": sent, NEXT_STATE: tf.concat(state, axis=1)}

    def state_after(self, action: tf.Tensor, reward: tf.Tensor) -> tf.Tensor:
        """The state after steps with these actions and raw rewards, with the core's left at 0."""
        assert self.memory is not None
        state = self.results(action, tf.zeros((reward.shape[0], self.encoder.core_size)))
        return self.memory.carried(state[NEXT_STATE], reward, tf.zeros_like(reward))

    def mask_of(self, fields: Tensors) -> tf.Tensor | None:
        """The legal actions, as the head takes them."""
        return self.head.read_mask(fields[MASK]) if MASK in fields else None

    def mask_for_play(self, fields: Tensors, output: tf.Tensor) -> tf.Tensor | None:
        """The actions that it draws from outside training."""
        mask = self.mask_of(fields)
        return self.head.without_rare(output, mask) if self.task.competitive else mask

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        """The TensorFlow Probability distribution that the network's output stands for."""
        return self.head.distribution(output, mask)

    def details(self, fields: Tensors, output: tf.Tensor | None = None, core: Any = ()) -> Tensors:
        """The best action for the env, any `next_state`, and whatever else the head tells."""
        if output is None:
            output, core = self.output_of(fields)
        head, mask = self.head, self.mask_for_play(fields, output)
        details, scale = head.details(output, mask), self.preprocessor.reward_unit
        if scale is not None and isinstance(head, QValues):
            details["q_values"] = mask_values(head.q_values(output) * scale.unit.value, mask)
        return self.export_outputs(head.best(output, mask), core) | details

    def export_outputs(self, action: tf.Tensor, core: Any) -> Tensors:
        """`results`, with an output for each part of the action."""
        results = self.results(action, core)
        return split_action(self.task.actions, results.pop("action")) | results

    def state_field(self, state: Any = None, reward: Any = None) -> Tensors:
        """An export's inputs `state` and `reward`, as a field."""
        memory = self.memory
        needed = [memory is not None, memory is not None and memory.takes_reward]
        for name, given, wanted in zip(("state", "reward"), (state, reward), needed, strict=True):
            if wanted == (given is None):
                raise UsageError(f"This policy {'needs a' if wanted else 'takes no'} {name}.")
        if reward is not None:
            state = tf.concat([state[:, :-1], tf.cast(reward, state.dtype)[:, None]], axis=1)
        return {} if state is None else {STATE: tf.cast(state, tf.float32)}

    def call(
        self,
        observation: Any,
        action_mask: Any = None,
        state: Any = None,
        reward: Any = None,
        agent_id: Any = None,
    ) -> Tensors:
        found = self._encoded(observation)
        fields = {f.name: tf.cast(found[f.name], f.dtype) for f in self.task.inputs}
        mask = self.task.mask
        if action_mask is None and mask is not None and self.task.masked:
            action_mask = mask.find(observation)
        if action_mask is not None and mask is not None and (pieces := mask.pieces(action_mask)):
            rows = [tf.cast(tf.reshape(x, [tf.shape(x)[0], -1]), mask.dtype) for x in pieces]
            action_mask = tf.concat(rows, axis=1)
        if action_mask is not None:
            fields[MASK] = action_mask
        if (agent := self.task.agent) is not None:
            if agent_id is None:
                raise UsageError("This policy needs an agent_id: a tensor with each row's name.")
            fields[agent.name] = tf.cast(agent_index(agent, agent_id), agent.dtype)
        return labelled(self.task.rows, self.details(fields | self.state_field(state, reward)))

    def _encoded(self, observation: Any) -> Tensors:
        if (rows := self.task.rows) is None:
            return {field.name: field.find(observation) for field in self.task.inputs}
        try:
            given = find_columns(observation, [x.name for x in rows.columns.values()])
        except SpaceError as error:
            raise SpaceError(f"Cannot use this table: {error}.") from None
        pairs = zip(rows.columns.items(), map(tf.convert_to_tensor, given), strict=True)
        return {name: encode_column(column, values) for (name, column), values in pairs}

    def get_config(self) -> dict[str, Any]:
        parts = [self.preprocessor, self.encoder, self.network, self._network_size]
        return {
            "name": self.name,
            "parts": keras.saving.serialize_keras_object(parts),
            "head": keras.saving.get_registered_name(type(self.head)),
            "head_config": self.head.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Policy":
        preprocessor, *networks, size = keras.saving.deserialize_keras_object(config["parts"])
        kind = keras.saving.get_registered_object(config["head"])
        if not (isinstance(kind, type) and issubclass(kind, Head)):
            raise FormatError(
                f"This policy has the head {config['head']}. Register that class with "
                "keras.saving.register_keras_serializable, or pass it in custom_objects."
            )
        head = kind(preprocessor.task.actions.space, **config["head_config"])
        return cls(preprocessor, networks[0], networks[1], head, size, name=config["name"])

    def build_from_config(self, config: Any) -> None:
        """The parts are built from their own configs."""


upgrade.register_policy_names(Policy)


class Actor:
    """Chooses every action: in the loop, on workers, in `act`, in evaluation and for PGPE.

    Its methods take a policy's `fields` and give its `results`. All but `act` are tensor code,
    which `call` runs on arrays. `noise` is the exploration's state.
    """

    def __init__(
        self,
        policy: Policy,
        exploration: Exploration,
        call: ArrayCalls,
        columns: Mapping[str, ActorColumn],
    ) -> None:
        self.policy, self.exploration, self._head = policy, exploration, policy.head
        self.call, self._columns = call, columns
        self._sizes = [x.shape[1] for x in tf.nest.flatten(self.initial_noise(1))]
        self.noise_size = sum(self._sizes)
        fields = policy.zeros(_EXAMPLE_ROWS)
        output, mask = policy.output_of(fields)[0], policy.mask_of(fields)
        best = self._head.best(output, mask)
        self.action_spec = tf.TensorSpec(best.shape[1:], best.dtype)
        """One action, as the agent holds it."""
        self.column_shapes: dict[str, tuple[int, ...]] = {}
        for name, values in self._column_values(output, mask, best).items():
            if values.shape[:1] != [_EXAMPLE_ROWS]:
                raise UsageError(f"The column {name!r} needs a row for each row of the output.")
            self.column_shapes[name] = tuple(values.shape[1:])
        self.unexplored = {
            name: np.zeros(x.shape, np.float32)
            for name, x in exploration.columns(self.initial_noise(1)).items()
        }
        """The exploration's columns for one step that it did not choose."""
        self.column_shapes |= {name: x.shape[1:] for name, x in self.unexplored.items()}

    def with_column(self, name: str, column: ActorColumn) -> "Actor":
        return Actor(self.policy, self.exploration, self.call, {**self._columns, name: column})

    def _column_values(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor
    ) -> Tensors:
        return {k: tf.cast(x(output, mask, action), tf.float32) for k, x in self._columns.items()}

    def columns_for(self, fields: Arrays, action: np.ndarray) -> Arrays:
        """The columns of steps whose actions, as the agent holds them, were chosen elsewhere."""

        def columns(x: Tensors) -> Tensors:
            return self._column_values(
                self.policy.output_of(x)[0], self.policy.mask_of(x), x["_action"]
            )

        return self.call("columns", columns, fields | {"_action": action}) if self._columns else {}

    def act(
        self, fields: Arrays, draw: int | None = None, weights: Sequence[np.ndarray] = ()
    ) -> Arrays:
        """The best action for each row, or a sample that the number `draw` determines.

        Any `weights` stand in for the policy's.
        """
        if draw is None and not weights:
            return self.call("act", self.best, fields)

        def act(x: Tensors) -> Tensors:
            own = self.policy.weights if weights else []
            values = [tf.ensure_shape(x[f"_{i}"], weight.shape) for i, weight in enumerate(own)]
            with keras.StatelessScope(list(zip(own, values, strict=True))):
                if draw is None:
                    return self.best(x)
                return self.sample(x, stream_key(0, "sample", x["_draw"]))

        inputs = fields | {f"_{index}": x for index, x in enumerate(weights)}
        drawn = {} if draw is None else {"_draw": np.array(draw, np.int64)}
        return self.call("sample", act, inputs | drawn)

    @property
    def knows_probabilities(self) -> bool:
        """Whether the head's `probability` is that of its samples, and not only a cloning loss."""
        head, kind = self._head, type(self._head)
        own = head.serves_probability or kind.probability is not Head.probability
        by_logits = isinstance(head, Categorical) and kind.sample is Categorical.sample
        by_distribution = (
            kind.imitation_loss is Head.imitation_loss
            and kind.distribution is not Head.distribution
        )
        return head.stochastic and head.actions.discrete and (own or by_logits or by_distribution)

    def probability(self, fields: Arrays, action: np.ndarray) -> np.ndarray:
        """The chance that `sample` gives each row's action, which is as the agent holds it."""

        def chance(x: Tensors) -> Tensors:
            mask = self.policy.mask_for_play(x, output := self.policy.output_of(x)[0])
            return {"chance": self._head.probability(output, mask, x["_action"])}

        return self.call("probability", chance, fields | {"_action": action})["chance"]

    def initial_noise(self, envs: int) -> Any:
        return self.exploration.initial_state(self._head, envs)

    def initial_memory(self, envs: int) -> Tensors:
        """The field that holds the policy's state, if it has one."""
        return {STATE: tf.zeros((envs, self.policy.memory.size))} if self.policy.memory else {}

    def carried(self, results: Tensors, reward: tf.Tensor, ended: tf.Tensor) -> Tensors:
        """That field for the next step, once the env has answered."""
        memory = self.policy.memory
        return {STATE: memory.carried(results[NEXT_STATE], reward, ended)} if memory else {}

    def draw(self, first_step: Any, length: int, envs: int, key: tf.Tensor) -> Any:
        """The exploration's random numbers for a rollout that starts at `first_step`."""
        offsets = np.arange(length * envs).reshape(length, envs, 1)
        return self.exploration.draw(self._head, tf.convert_to_tensor(first_step) + offsets, key)

    def explore(
        self, fields: Tensors, noise: Any, first: tf.Tensor, draws: Any
    ) -> tuple[tf.Tensor, Tensors, Any]:
        """An action as the agent holds it, the results with any columns, and the next noise."""
        noise = tf.nest.map_structure(lambda x: x * (1.0 - first[:, None]), noise)
        policy, exploration, own = self.policy, self.exploration, self.exploration.model
        (features, core), mask = policy.features_of(fields), policy.mask_of(fields)
        output = tf.cast(policy.network(features, training=False), tf.float32)
        outputs = output if own is None else (output, own(features, training=False))
        action, noise = exploration.choose(self._head, outputs, mask, noise, draws)
        columns = self._column_values(output, mask, action) | exploration.columns(noise)
        stored = {_COLUMN + name: x for name, x in columns.items()}
        return action, policy.results(action, core) | stored, noise

    def explore_flat(
        self, fields: Tensors, noise: tf.Tensor, first: tf.Tensor, draws: Any
    ) -> Tensors:
        """`explore` as one dict, for callers that hold the noise as `[envs, noise_size]`."""
        parts = tf.split(noise, self._sizes, axis=1) if self._sizes else []
        nested = tf.nest.pack_sequence_as(self.initial_noise(1), parts)
        action, results, nested = self.explore(fields, nested, first, draws)
        noise = tf.concat(tf.nest.flatten(nested), axis=1) if parts else noise
        return results | {"held": action, "noise": noise}

    def best(self, fields: Tensors, weights: Sequence[tf.Tensor] | None = None) -> Tensors:
        """The results of the deterministic action.

        With `weights`, row `i` is acted on with row `i` of each as the trainable weights.
        """
        policy = self.policy
        output, core = (
            policy.output_of(fields) if weights is None else self._rowwise(fields, weights)
        )
        return policy.results(self._head.best(output, policy.mask_of(fields)), core)

    def sample(self, fields: Tensors, key: tf.Tensor) -> Tensors:
        """The results of a draw from a stochastic policy, with no other exploration."""
        output, core = self.policy.output_of(fields)
        mask = self.policy.mask_for_play(fields, output)
        noise = self._head.noise([tf.shape(output)[0]], key)
        return self.policy.results(self._head.sample(output, mask, noise), core)

    def _rowwise(self, fields: Tensors, weights: Sequence[tf.Tensor]) -> Any:
        policy = self.policy

        def output(inputs: tuple[list[tf.Tensor], Tensors]) -> Any:
            values, row = inputs
            with keras.StatelessScope(list(zip(policy.trainable_weights, values, strict=True))):
                batch = policy.output_of({name: x[None] for name, x in row.items()})
            return tf.nest.map_structure(lambda x: x[0], batch)

        names = [field.name for field in policy.task.inputs] + [STATE] * bool(policy.memory)
        inputs = (list(weights), {name: fields[name] for name in names})
        # Eagerly, vectorizing would trace at every step. Some layers cannot take a kernel per row.
        if not (tf.executing_eagerly() or has_convolution([policy])):
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):
                return tf.vectorized_map(output, inputs, fallback_to_while_loop=False)
        return tf.map_fn(
            output, inputs, fn_output_signature=(tf.float32, tf.float32 if policy.memory else ())
        )


def extras_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """A rollout's `extras`, from a policy's fields and an actor's results."""
    columns = {k.removeprefix(_COLUMN): x for k, x in values.items() if k.startswith(_COLUMN)}
    return columns | ({"state": values[STATE]} if STATE in values else {})
