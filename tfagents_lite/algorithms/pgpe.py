"""Policy gradients with parameter-based exploration (Sehnke et al., 2010)."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import keras
import numpy as np
import pydantic
import tensorflow as tf

from tfagents_lite import heads, networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience import Generation, Generations
from tfagents_lite.networks import flatten, unflatten
from tfagents_lite.running.playable import Player
from tfagents_lite.settings import (
    Activation,
    Converted,
    Count,
    Fixed,
    Fraction,
    Free,
    Model,
    NonNegative,
    OptimizerChoice,
    PopulationSettings,
    Positive,
    Rate,
    Sizes,
    Word,
)


@keras.saving.register_keras_serializable("tfagents_lite")
class PGPE(Agent):
    """Learns a Gaussian over the policy's weights from whole episodes' returns alone."""

    class Settings(PopulationSettings):
        default_follows: ClassVar = {"learning_rate": "optimizer"}
        with_memory: ClassVar = {
            "memory_units": 8,
            "sigma": 0.3,
            "learning_rate": 0.15,
            "input_gain": None,
        }

        num_envs: Converted[Count] = 33
        hidden_units: Fixed[Sizes] = (16,)
        activation: Fixed[Activation] = "tanh"
        optimizer: Converted[OptimizerChoice] = "clipup"
        learning_rate: Free[Rate] = 0.4
        fitness: Free[Annotated[Literal["ranks", "raw"], Word]] = "ranks"
        baseline_rate: Free[Fraction] = 0.1
        sigma: Converted[Positive] = 0.6
        sigma_learning_rate: Free[NonNegative] = 0.1
        max_sigma_change: Free[Fraction] = 0.2
        min_sigma: Free[Positive] = 1e-3
        input_gain: Fixed[Positive | None] = 3.0
        actor: Fixed[Model] = None

        @pydantic.model_validator(mode="after")
        def _agree(self) -> Self:
            if self.min_sigma > self.sigma:
                raise ValueError(f"sigma is {self.sigma}, below min_sigma, {self.min_sigma}")
            return self

        def dependent_defaults(self) -> dict[str, Any]:
            # ClipUp's rate is a distance, and far larger than other optimizers can take.
            rate = {} if self.optimizer == "clipup" else {"learning_rate": 0.02}
            return super().dependent_defaults() | rate

    def build(self) -> None:
        settings, head = self.settings, heads.for_space(self.action_space, stochastic=False)

        def default() -> keras.Model:
            body, zeros = (settings.hidden_units, settings.activation), keras.initializers.Zeros()
            return networks.mlp(
                head.size, *body, output_initializer=zeros, input_gain=settings.input_gain
            )

        self.encoder = self.make_encoder()
        self.actor = self.make_network("actor", default, head)
        self.policy = self.make_policy(self.encoder, self.actor, head)
        self.experience = self._generations = Generations(self._noise, depends_on=["sigma"])
        self._baseline = tf.Variable(0.0, trainable=False)
        self._sigmas: dict[int, np.ndarray] = {}
        self._start_search()

    def _start_search(self) -> None:
        weights = self.policy.trainable_weights
        if not weights:
            raise SettingsError("The policy has no trainable weights to search among.")
        self._searched = [(id(weight), math.prod(weight.shape)) for weight in weights]
        # The policy's weights are the mean. This flat copy gives the optimizer one vector.
        self._mean = keras.Variable(flatten(weights), name="mean")
        start = self.settings.sigma
        sigmas = [self._sigmas.get(key, np.full(size, start)) for key, size in self._searched]
        self.sigma = keras.Variable(np.concatenate(sigmas), dtype="float32", trainable=False)
        self.optimizer = self.make_optimizer(self._mean)

    def trainable_changed(self) -> None:
        keys, sizes = zip(*self._searched, strict=True)
        if keys != tuple(map(id, self.policy.trainable_weights)):
            parts = np.split(self.sigma.numpy(), np.cumsum(sizes)[:-1])
            self._sigmas = dict(zip(keys, parts, strict=True))
            self._start_search()

    def use_averages(self) -> bool:
        averaged = super().use_averages()
        if averaged and self.updates:
            self._move_policy()
        return averaged

    def _move_policy(self) -> None:
        weights = self.policy.trainable_weights
        for weight, value in zip(weights, unflatten(self._mean.value, weights), strict=True):
            weight.assign(value)

    def settings_changed(self, names: frozenset[str]) -> None:
        if "sigma" in names:
            self.sigma.assign(tf.fill(self.sigma.shape, self.settings.sigma))

    def _noise(self, key: tf.Tensor) -> tf.Tensor:
        count = self.settings.population_size // (2 if self.settings.mirrored else 1)
        noise = self.sigma.value * tf.random.stateless_normal([count, *self.sigma.shape], key)
        return tf.concat([noise, -noise], axis=0) if self.settings.mirrored else noise

    def _fitness(self, returns: tf.Tensor) -> tf.Tensor:
        if self.settings.fitness == "ranks":
            return ops.centered_ranks(returns)
        # Measured from one member, so that equal returns give exactly their own mean.
        mean = returns[0] + tf.reduce_mean(returns - returns[0])
        baseline = tf.where(self.update_count > 0, self._baseline, mean)
        self._baseline.assign(ops.moving_average(baseline, mean, self.tunables.baseline_rate))
        gains = returns - baseline
        size = tf.reduce_mean(tf.abs(gains)) if self.settings.unit_free else 1.0
        return tf.math.divide_no_nan(gains, size)

    def train_step(self, batch: Generation, key: tf.Tensor) -> dict[str, tf.Tensor]:
        tunables, sigma = self.tunables, tf.convert_to_tensor(self.sigma)
        fitness = self._fitness(batch.returns)
        ascent, widening = ops.pgpe_gradients(batch.noise, fitness, sigma)
        if self.settings.mirrored:
            # Summed by pairs, so that ties cancel exactly: ClipUp would amplify a rounding error.
            plus, minus = tf.split(fitness, 2)
            ascent = ops.pgpe_gradients(tf.split(batch.noise, 2)[0], (plus - minus) / 2, sigma)[0]

        self._mean.assign(flatten(self.policy.trainable_weights))
        self.minimize(lambda: -tf.reduce_sum(ascent * self._mean.value), self._mean, self.optimizer)
        self._move_policy()

        limit = tunables.max_sigma_change * sigma
        change = tf.clip_by_value(tunables.sigma_learning_rate * widening, -limit, limit)
        self.sigma.assign(tf.maximum(sigma + change, tunables.min_sigma))
        return {"train/sigma": tf.reduce_mean(self.sigma.value)}

    def ask(self) -> np.ndarray:
        """This generation's members, as rows of the policy's flattened trainable weights.

        Score each, with `act(..., member=i)` or in any other way, and then call `tell`.
        With `mirrored`, rows `i` and `i + population_size // 2` should face the same episode.
        """
        return self._generations.ask()

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool | None = None,
        member: int | None = None,
        *,
        agent_id: Any = None,
    ) -> Any:
        """The mean policy's action, or after `ask` that of one `member`."""
        if member is None:
            return super().act(observation, action_mask, deterministic, agent_id=agent_id)
        if self.policy.memory:
            raise UsageError("This policy has memory, so play each member with player(member=i).")
        return self.player(member).act(observation, action_mask, agent_id=agent_id)

    def player(self, member: int | None = None) -> Player:
        """A player of the mean policy, or after `ask` of one `member`."""
        if member is None:
            return super().player()

        def step(observation: Any, mask: Any, deterministic: Any, agent_id: Any, state: Any) -> Any:
            self.policy.task.identify(agent_id, 1)  # Refuses any.
            if not (deterministic is None or deterministic):
                raise UsageError("A member always takes its best action.")
            return self._generations.act(observation, mask, member, state)

        return Player(self.policy.memory, step)

    def tell(self, returns: Sequence[float]) -> dict[str, float]:
        """Learn from the return of each member that `ask` gave. Returns the logs.

        Each `act(..., member=i)` counts as a step, and a round as at least one step per member.
        """
        return self._generations.tell(returns)
