"""What DDPG, TD3 and SAC share: an actor, and Q-critics with targets."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import keras
import tensorflow as tf

from tfagents_lite import networks
from tfagents_lite.agent.replay_agent import ReplayAgent, ReplayBatch, ReplaySettings
from tfagents_lite.errors import SettingsError
from tfagents_lite.networks.builders import action_critic
from tfagents_lite.policies.policy import Policy
from tfagents_lite.policies.preprocessing import Tensors
from tfagents_lite.settings import Fixed, Free, Model, Rate
from tfagents_lite.values import Sizes, Word

Normalization = Annotated[Literal["batch", "layer", "none"], Word]


class ActorCriticSettings(ReplaySettings):
    rate_settings = ("learning_rate", "critic_learning_rate")

    hidden_units: Fixed[Sizes] = (128, 128)
    normalization: Fixed[Normalization] = "none"
    actor: Fixed[Model] = None
    critic: Fixed[Model] = None
    critic_learning_rate: Free[Rate | None] = None


def q_of(
    critic: keras.Layer, features: tf.Tensor, action: tf.Tensor, training: bool = False
) -> tf.Tensor:
    return tf.cast(critic([features, action], training=training), tf.float32)[:, 0]


class ActorCritic(ReplayAgent):
    Settings: ClassVar[type[ActorCriticSettings]] = ActorCriticSettings

    def _build(
        self, kind: type[Policy], actor_sizes: Sequence[int], twin: bool, target_actor: bool
    ) -> None:
        settings, actions = self.settings, self._task.actions
        actions.require_bounded(type(self).__name__)
        if settings.normalization == "batch" and settings.batch_size < 2:
            raise SettingsError("Batch-norm needs a batch_size of at least 2.")
        body = (settings.hidden_units, settings.activation)
        self.encoder, example, features = self._encode_example()
        pair = [features, tf.zeros((features.shape[0], actions.size))]

        def actor() -> keras.Model:
            small = keras.initializers.RandomUniform(-0.003, 0.003)
            return networks.mlp(
                actor_sizes[0],
                *body,
                normalization=settings.normalization,
                output_initializer=small,
            )

        def critic() -> keras.Model:
            # Plain batch-norm learns badly here: it would train on batch statistics of replayed
            # actions, then judge the actor's with moving ones. Renormalisation makes them agree.
            kind: Any = "renorm" if settings.normalization == "batch" else settings.normalization
            return action_critic(features.shape[1], actions.size, *body, kind)

        self.actor = self._network("actor", actor, features, actor_sizes)
        self.critic = self._network("critic", critic, pair, [1])
        encoder = self._preprocessor.default_encoder
        self.target_encoder = self._target("encoder", self.encoder, encoder, example)
        self.target_critic = self._target("critic", self.critic, critic, pair)
        if target_actor:
            self.target_actor = self._target("actor", self.actor, actor, features)
        if twin:
            self.critic_2 = self._network("critic", critic, pair, [1])
            self._require_different(self.critic, self.critic_2)
            self.target_critic_2 = self._target("critic", self.critic_2, critic, pair)
        self.policy = self._once(
            "policy", lambda: kind(self._preprocessor, self.encoder, self.actor)
        )
        self.optimizer = self.make_optimizer(self._actor_parts())
        self.critic_optimizer = self.make_optimizer(
            [self.encoder, *self._critics()], settings.critic_learning_rate
        )

    def _require_different(self, first: keras.Layer, second: keras.Layer) -> None:
        pairs = zip(first.trainable_weights, second.trainable_weights, strict=False)
        if all(tf.reduce_all(tf.equal(a, b)) for a, b in pairs):
            raise SettingsError(
                f"{type(self).__name__} needs two critics that start different. Give critic as a "
                "function that builds a new model each time, with unseeded initializers."
            )

    def _critics(self, prefix: str = "") -> list[keras.Layer]:
        names = (f"{prefix}critic", f"{prefix}critic_2")
        return [getattr(self, name) for name in names if hasattr(self, name)]

    def _actor_parts(self) -> list[Any]:
        log_stddev = getattr(self.policy, "log_stddev", None)
        return [self.actor] if log_stddev is None else [self.actor, log_stddev]

    def _least_q(self, features: tf.Tensor, action: tf.Tensor, prefix: str = "") -> tf.Tensor:
        first, *others = (q_of(critic, features, action) for critic in self._critics(prefix))
        return tf.minimum(first, others[0]) if others else first

    def _train_critics(
        self, batch: ReplayBatch, next_value: tf.Tensor
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """Fit the encoder and the critics. Returns the logs, and the features for the actor."""
        target = batch.reward + batch.discount * next_value

        def loss_function() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            features = self.encoder(batch.observation, training=True)
            qs = [q_of(critic, features, batch.action, training=True) for critic in self._critics()]
            loss = tf.add_n([tf.reduce_mean(batch.weight * tf.square(target - q)) for q in qs])
            return loss, qs[0], features

        trained = [self.encoder, *self._critics()]
        loss, q, features = self.minimize(loss_function, trained, self.critic_optimizer)
        logs = {"loss/critic": loss, "train/q_value": tf.reduce_mean(q), "td_error": target - q}
        return logs, features

    def _update(self, batch: Any) -> dict[str, tf.Tensor]:
        results = super()._update(batch)
        delay = getattr(self.settings, "policy_delay", 1)
        if delay == 1:
            self._follow()
        else:
            self._placement.when(tf.equal(self._updates % delay, 0), self._follow)
        return results

    def _draw(self, steps: tf.Tensor, key: tf.Tensor) -> Any:
        """Whether warm-up is still on, its uniform actions, and normal noise for afterwards."""
        normal = tf.random.stateless_normal([*steps.shape[:2], self._task.actions.size], key)
        return self._warming_up(steps), tf.math.erf(normal * 0.5**0.5), normal

    def _value(self, fields: Tensors) -> tf.Tensor:
        features = self.encoder(self._preprocessor.apply(fields), training=False)
        output = tf.cast(self.actor(features, training=False), tf.float32)
        return self._least_q(features, self.policy.best(output, None))
