"""Features that a network learns by fitted Q evaluation (Le et al., 2019), as images need."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.errors import SettingsError
from tfagents_lite.estimation.doubly_robust import Log
from tfagents_lite.estimation.features import Features
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.experience.coverage import at_most
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.exploration import Exploration
from tfagents_lite.running.reports import History
from tfagents_lite.schedules import Linear
from tfagents_lite.settings import ActorCriticSettings, Count, Fraction, Free

_MAX_VALUES, _MAX_ROWS = 2**27, 200_000
# The key of the policy's action among the observation's fields, whose names have no capitals.
_WANTED = "POLICY"
# With other values of these, the network would learn another quantity.
_FIXED = {"n_step": 1, "conservatism": 0, "clip_rewards": False, "frame_stack": 1}


@keras.saving.register_keras_serializable("tfagents_lite")
class FittedQ(Agent):
    """Learns the value of a fixed policy.

    An action here is the logged one minus the policy's, so the policy itself always takes zero.
    """

    reward_powers = Agent.reward_powers | {"loss/critic": 2}

    class Settings(ActorCriticSettings):
        batch_size: Free[Count] = 256
        tau: Free[Fraction] = 0.02

    def build(self) -> None:
        settings, head = self.settings, heads.Clipped(self.action_space)
        self.encoder = self.make_encoder()
        body = (settings.hidden_units, settings.activation, settings.normalization)
        critic = partial(networks.action_critic, self.feature_size, head.size, *body)
        self.critic = self.make_network("critic", critic, 1, action_size=head.size)
        self.target_encoder = self.make_target(self.encoder)
        self.target_critic = self.make_target(self.critic)
        self.schedule_targets(settings.tau)
        zero = self.make_network(
            "actor", lambda: keras.layers.Dense(head.size, None, False, "zeros"), head
        )
        self.policy = self.make_policy(self.encoder, zero, head)
        self.exploration, self.experience = Exploration(), Replay()
        self.optimizer = self.make_optimizer([self.encoder, self.critic])

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        features = self.target_encoder(batch.next_observation, training=False)
        value = losses.least_q([self.target_critic], features, tf.zeros_like(batch.action))
        loss = partial(losses.critics, self.encoder, [self.critic], batch, value)
        return dict(self.minimize(loss, [self.encoder, self.critic], self.optimizer)[1])

    def last_layers(self, observations: Any, offset: np.ndarray) -> np.ndarray:
        """Each row's value, and the default critic's last hidden layer."""
        fields, critic = self.policy.task.read(observations, None, batched=True), self.critic
        inputs = [self.policy.features_of(fields)[0], tf.constant(offset)]
        if self.settings.critic is None:
            critic = keras.Model(critic.inputs, [critic.layers[-1].input, *critic.outputs])
        layers = tf.nest.flatten(critic(inputs, training=False))
        return np.hstack([np.asarray(x, float) / x.shape[1] ** 0.5 for x in layers])


class LearntFeatures:
    """Called with rows, it fits a network to them, and adds its last layers to `base`."""

    def __init__(self, updates: int, seed: int, fit: Any, settings: Mapping[str, Any]) -> None:
        """`fit` has the `callbacks` and `verbose` of `fit_offline`."""
        if taken := sorted(_FIXED.keys() & settings.keys()):
            raise SettingsError(f"estimate_return sets {', '.join(taken)} itself.")
        usual = {"learning_rate": Linear(1e-3, 0, updates), "replay_capacity": 256}
        self._settings: dict[str, Any] = {**usual, **settings, **_FIXED}
        FittedQ.Settings.read("estimate_return", self._settings)
        self._updates, self._seed, self._fit = updates, seed, fit
        self.history = History()

    def __call__(self, log: Log, base: Features, rows: np.ndarray) -> Features:
        vectors, episodes, steps = log.vectors, log.episodes, log.vectors.steps
        most = min(_MAX_VALUES // sum(field.size for field in steps.task.inputs), _MAX_ROWS)
        rows = at_most(rows, most, np.random.default_rng(self._seed))

        def seen(rows: np.ndarray, outcome: bool, wanted: np.ndarray) -> dict[str, np.ndarray]:
            fields = steps.fields(rows, outcome)
            inputs = {field.name: fields[field.name] for field in steps.task.inputs}
            return inputs | {_WANTED: vectors.one_hot(wanted)}

        offsets = vectors.one_hot(log.logged[rows]) - vectors.one_hot(log.wanted[rows])
        free, stack = spaces.Box(-np.inf, np.inf, offsets.shape[1:]), steps.task.frame_stack
        parts = {
            x.name: batch_space(x.space, stack) if stack > 1 else x.space for x in steps.task.inputs
        }
        ended = episodes.dataset.terminated[rows]
        data = Dataset.from_arrays(
            seen(rows, False, log.wanted[rows]),
            offsets,
            episodes.dataset.rewards[rows],
            seen(rows, True, log.next_wanted[rows]),
            *(ended, ~ended),
            observation_space=spaces.Dict(parts | {_WANTED: free}),
            action_space=free,
        )
        # The network sees no clock, so a time limit becomes a discount.
        gamma = min(episodes.gamma, 1 - 1 / (episodes.limit or 1000))
        with FittedQ(data, seed=self._seed, gamma=gamma, **self._settings) as network:
            self.history = network.fit_offline(data, self._updates, **self._fit)

        def features(
            rows: np.ndarray, outcome: bool, action: np.ndarray, wanted: np.ndarray
        ) -> np.ndarray:
            offset = vectors.one_hot(action) - vectors.one_hot(wanted)
            learnt = network.last_layers(seen(rows, outcome, wanted), offset)
            return np.hstack([base(rows, outcome, action, wanted), learnt])

        return features
