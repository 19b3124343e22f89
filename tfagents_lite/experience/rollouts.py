"""Learning from the latest rollout, and then dropping it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.compiling import Jit
from tfagents_lite.experience.base import Experience, Rollout, Signal
from tfagents_lite.ops import Tensors
from tfagents_lite.policy import extras_of
from tfagents_lite.preprocessing import StateScaler
from tfagents_lite.recurrent import Outcomes, Sequences
from tfagents_lite.settings import GradientSettings
from tfagents_lite.spaces.task import STATE
from tfagents_lite.state import StateDict, Stored, prefixed

# In `extras`: the log-probability of an observed action, noted before the policy changed.
ACTED = "_log_prob"
# In `extras`: a PettingZoo env's `state()` before and after a step, for a central critic.
ENV_STATES = ("_env_state", "_next_env_state")


def _map(function: Callable[..., Any], *batches: Any) -> Any:
    return tf.nest.map_structure(lambda *x: None if x[0] is None else function(*x), *batches)


def _joined(batch: Any, length: int) -> Any:
    """Make the single steps of each `Sequences` in a batch into sequences of `length`."""

    def join(part: Any) -> Any:
        if not isinstance(part, Sequences):
            return None  # Look inside it.
        part = part._replace(first=tf.reshape(part.first, [-1, length]))
        if part.outcomes:
            part = part._replace(
                outcomes=part.outcomes._replace(ahead=tf.zeros_like(part.first, tf.int32))
            )
        return part

    return keras.tree.traverse(join, batch)


class Steps(NamedTuple):
    """A rollout as `time * envs` rows, with observations preprocessed and rewards scaled.

    `cut` is 1 where the next step of that env is not in the rollout, or is of another episode.
    With memory the two observations are `Sequences` of one step each, which `Rollouts` joins
    into longer ones for the updates.
    """

    observation: Any
    action: tf.Tensor
    reward: tf.Tensor
    terminated: tf.Tensor
    cut: tf.Tensor
    next_observation: Any
    action_mask: tf.Tensor | None
    next_action_mask: tf.Tensor | None
    extras: Mapping[str, tf.Tensor]
    num_envs: int

    def advantages(
        self, value: tf.Tensor, next_value: tf.Tensor, gamma: Any, trace_decay: Any
    ) -> tf.Tensor:
        """Generalised advantage estimates per row. Adding `value` gives lambda-returns."""
        columns = (self.reward, value, next_value, self.terminated, self.cut)
        by_time = (tf.reshape(x, [-1, self.num_envs]) for x in columns)
        return tf.reshape(ops.gae(*by_time, gamma, trace_decay), [-1])  # type: ignore[call-arg]


class Rollouts(Experience[GradientSettings]):
    """Makes one batch of each rollout, and updates from it in shuffled parts.

    Args:
        make_batch: From `Steps` to what `train_step` takes: any nest of tensors, a row per step.
        passes: How often each step is used.
        batch_size: The rows of one update. By default, all of them.
        until: Given an update's results, whether to skip the rest of this rollout's.
        afterwards: Called with the whole batch when its updates are done.
    """

    def __init__(
        self,
        make_batch: Callable[[Steps], Any],
        passes: int = 1,
        batch_size: int | None = None,
        until: Callable[[Tensors], tf.Tensor] | None = None,
        afterwards: Callable[[Any], None] | None = None,
    ) -> None:
        self._make_batch, self._passes, self._size = make_batch, passes, batch_size
        self._until, self._afterwards = until, afterwards
        self._pending: list[Rollout] = []
        # Log-probabilities of the oldest pending steps, noted before the policy changed.
        self._acted = np.zeros(0, np.float32)

    def build(self) -> None:
        self._total = self.settings.num_envs * self.settings.rollout_length
        self._size = min(self._size or self._total, self._total)
        # The rows that stay together when shuffled, and how many such groups an update gets.
        self._groups: np.ndarray = np.arange(self._total)
        self._count = self._size
        if self.policy.memory:
            self._groups = self._sequence_rows()
            whole = self._size == self._total
            self._count = (
                len(self._groups) if whole else max(self._size // self._groups.shape[1], 1)
            )
        name = "The number of sequences" if self.policy.memory else "The batch size"
        self._learner.placement.require_even_split(name, self._count)

    def _sequence_rows(self) -> np.ndarray:
        """An env's last sequence overlaps the one before, if the rollout is no multiple of them."""
        steps, envs = self.settings.rollout_length, self.settings.num_envs
        length = self.settings.steps_per_sequence()
        starts = np.minimum(np.arange(0, steps, length), steps - length)
        times = starts[:, None, None] + np.arange(length)
        return np.asarray(times * envs + np.arange(envs)[:, None]).reshape(-1, length)

    def _part(self, batch: Any, groups: Any) -> Any:
        if not self.policy.memory:
            return _map(lambda x: tf.gather(x, groups), batch)
        rows = tf.reshape(tf.gather(self._groups, groups), [-1])
        return _joined(_map(lambda x: tf.gather(x, rows), batch), self._groups.shape[1])

    def learn(self, rollout: Rollout) -> None:
        self.adapt_rewards(rollout)
        batch = self._make_batch(self._steps_of(rollout))
        self._update_in_passes(batch)
        if self._afterwards is not None:
            self._learner.placement.per_replica(self._afterwards, batch)
        # Last, so that the updates saw the observations as the acting policy did.
        self.adapt_observations(rollout)

    def _steps_of(self, rollout: Rollout) -> Steps:
        policy, envs = self.policy, rollout.first.shape[1]
        flat = _map(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), rollout)
        before, after = map(policy.preprocessor.apply, (flat.observation, flat.next_observation))
        if policy.memory:
            states = flat.extras["state"], policy.state_after(flat.action, flat.reward)
            state, next_state = map(policy.preprocessor.apply_to_state, states)
            before = Sequences(before, state, flat.first[:, None])
            ahead = tf.zeros_like(before.first, tf.int32)
            after = before._replace(outcomes=Outcomes(after, next_state, ahead))
        return Steps(
            observation=before,
            action=flat.action,
            reward=self.scale_reward(flat.reward),
            terminated=flat.terminated,
            cut=tf.concat([flat.first[envs:], tf.ones(envs)], axis=0),
            next_observation=after,
            action_mask=policy.mask_of(flat.observation),
            next_action_mask=policy.mask_of(flat.next_observation),
            extras=flat.extras,
            num_envs=envs,
        )

    def _update_in_passes(self, batch: Any) -> None:
        total, size = len(self._groups), self._count
        count = self._passes * (total // size)
        if size < total:
            key = self._learner.key("shuffle", self._learner.updates)
            order = ops.permutations(self._passes, total, key)
            order = tf.reshape(order[:, : total - total % size], [count, size])
        elif self.policy.memory:
            batch = self._part(batch, np.arange(total))
        if (count, size) == (1, total):
            self.update(batch)
            return

        def body(done: tf.Tensor, enough: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            part = batch if size == total else self._part(batch, order[done])
            results = self.update(part)
            return done + 1, enough if self._until is None else self._until(results)

        start = (tf.constant(0), tf.constant(False))
        tf.while_loop(
            lambda done, enough: (done < count) & ~enough, body, start, parallel_iterations=1
        )

    def add(self, step: Rollout) -> None:
        self._pending.append(step)
        self._learner.steps.assign_add(1)

    def before_policy_changes(self) -> None:
        def log_prob(inputs: Tensors) -> Tensors:
            output, mask = self.policy.output_of(inputs)[0], self.policy.mask_of(inputs)
            return {"": self.policy.head.density(output, mask).log_prob(inputs["_action"])}

        unnoted = self._pending[len(self._acted) :]
        if unnoted and self.policy.head.stochastic:
            steps = _map(lambda *x: np.concatenate(x)[:, 0], *unnoted)
            inputs = {**steps.observation, "_action": steps.action}
            inputs |= {STATE: steps.extras["state"]} if self.policy.memory else {}
            self._acted = np.append(self._acted, self._actor.call("log_prob", log_prob, inputs)[""])

    def train(self) -> None:
        length = self.settings.rollout_length

        def learn(rollout: Rollout) -> None:
            self._move_targets(length)
            self.learn(rollout)

        while len(self._pending) >= length and self.settings.num_envs == 1:
            if len(self._pending) > length:
                self.before_policy_changes()
            acted = np.append(self._acted, np.full(length, np.nan, np.float32))[:length, None]
            rollout = _map(lambda *x: np.concatenate(x), *self._pending[:length])
            rollout = _map(tf.constant, rollout._replace(extras=rollout.extras | {ACTED: acted}))
            self._learner.programs.get("learn_from", learn, Jit.LEARNING)(rollout)
            self._pending, self._acted = self._pending[length:], self._acted[length:]

    def state(self, replay: bool) -> StateDict:
        columns = zip(*map(tf.nest.flatten, self._pending), strict=True)
        pending = {str(index): np.stack(column) for index, column in enumerate(columns)}
        acted = {"running/acted": self._acted} if len(self._acted) else {}
        return super().state(replay) | prefixed("running/pending", pending) | acted

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        fields = self.policy.task.zeros(1)
        extras = extras_of(self.policy.zeros(1)) | dict.fromkeys(self.columns, 0)
        shape = Rollout(fields, 0, 0, 0, fields, 0, extras)
        rows = zip(*stored.under("running/pending").arrays().values(), strict=True)
        self._pending = [tf.nest.pack_sequence_as(shape, row) for row in rows]
        if "running/acted" in stored:
            self._acted = stored["running/acted"]


class RolloutBatch(NamedTuple):
    """Steps of the latest rollout. Observations are preprocessed, ready for the encoder.

    `log_prob` is that of `action` under the policy that chose it.
    `extras` has the columns that `build` added. `env_state` is for a central critic.
    `signal_targets` has what each signal's critic should give, by the signal's name.
    """

    observation: Any
    action: tf.Tensor
    log_prob: tf.Tensor
    advantage: tf.Tensor
    value_target: tf.Tensor
    action_mask: tf.Tensor | None
    extras: Mapping[str, tf.Tensor] = {}
    env_state: tf.Tensor | None = None
    signal_targets: Mapping[str, tf.Tensor] = {}

    def for_critic(self, features: tf.Tensor) -> tf.Tensor:
        """The encoder's features, followed by any `env_state`."""
        return _with_state(features, self.env_state)


def _with_state(features: tf.Tensor, state: tf.Tensor | None) -> tf.Tensor:
    return features if state is None else tf.concat([features, state], axis=1)


class Advantages(Rollouts):
    """`Rollouts` of `RolloutBatch`es, whose advantages come from the agent's `estimate_value`.

    Args:
        gae_lambda: How far an advantage looks ahead.
        normalize: Whether to standardise each update's advantages.
        state_scaler: With one, the critic also reads the env's `state()`.
        signals: Their advantages, each times its weight, are added to the reward's.
        **schedule: `passes` and the other arguments of `Rollouts`.
    """

    def __init__(
        self,
        gae_lambda: Any,
        normalize: bool = False,
        state_scaler: StateScaler | None = None,
        signals: Sequence[Signal] = (),
        **schedule: Any,
    ) -> None:
        super().__init__(self._with_advantages, **schedule)
        self.signals = signals
        self._gae_lambda, self._normalize, self._scaler = gae_lambda, normalize, state_scaler

    def adapt_observations(self, rollout: Rollout) -> None:
        super().adapt_observations(rollout)
        if self._scaler is not None:
            self._scaler.adapt(rollout.extras[ENV_STATES[0]])

    def _with_advantages(self, steps: Steps) -> RolloutBatch:
        policy, estimate = self.policy, self._context.estimate_value
        features = policy.encoder(steps.observation, training=False)
        next_features = policy.encoder(steps.next_observation, training=False)
        state, next_state = (
            self._scaler and self._scaler.apply(steps.extras[x]) for x in ENV_STATES
        )
        value = estimate(_with_state(features, state), steps.action_mask)
        next_value = estimate(_with_state(next_features, next_state), steps.next_action_mask)
        advantage = steps.advantages(value, next_value, self.tunables.gamma, self._gae_lambda)
        target, signal_targets = advantage + value, {}
        for signal in self.signals:
            values = [signal.critic(x, training=False)[:, 0] for x in (features, next_features)]
            paid = steps._replace(reward=signal.reward(steps))
            own = paid.advantages(values[0], values[1], self.tunables.gamma, self._gae_lambda)
            signal_targets[signal.name] = own + values[0]
            advantage += signal.weight() * own
        output = policy.network(features, training=False)
        log_prob = policy.head.density(output, steps.action_mask).log_prob(steps.action)
        if (acted := steps.extras.get(ACTED)) is not None:
            log_prob = tf.where(tf.math.is_nan(acted), log_prob, acted)
        return RolloutBatch(
            steps.observation,
            steps.action,
            log_prob,
            advantage,
            target,
            steps.action_mask,
            {name: steps.extras[name] for name in self.columns},
            state,
            signal_targets,
        )

    def update(self, batch: RolloutBatch) -> dict[str, tf.Tensor]:
        if self._normalize and batch.advantage.shape[0] > 1:
            mean, variance = tf.nn.moments(batch.advantage, [0])
            batch = batch._replace(advantage=(batch.advantage - mean) / (tf.sqrt(variance) + 1e-8))
        return super().update(batch)
