"""An agent's view of a dataset: its statistics, its buffers, and how it is sampled."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.errors import SettingsError
from tfagents_lite.experience import Experience, Replay
from tfagents_lite.experience.replay import BatchShape, Sampler
from tfagents_lite.experience.transfer import logged_rollouts
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.heads import QValues


class Units(NamedTuple):
    """The size of a typical reward and of a typical discounted return, in the env's units.

    Both are 0 for a log without rewards.
    """

    reward: float
    value: float


def _chosen_n_step(settings: Any) -> bool:
    """Whether the user asked for n-step returns. Under the default, one-step returns will do."""
    fields, given = type(settings).model_fields, settings.model_fields_set
    # `load` and `configure` give every setting.
    named = "n_step" in given and given != fields.keys()
    return bool(settings.n_step > 1 and (named or settings.n_step != fields["n_step"].default))


def accept(steps: Transitions, settings: Any, cloning: bool) -> None:
    """Refuse a log in an order that the settings cannot use, or else keep its columns' names."""
    needs = {
        "frame_stack": steps.task.frame_stack > 1,
        "memory": settings.has_memory,
        "hindsight": not cloning and settings.goals_per_real,
        "n_step": not cloning and _chosen_n_step(settings),
    }
    without = {"hindsight": ", or set hindsight=0", "n_step": ", or set n_step=1"}
    for name in filter(needs.get, needs):
        steps.dataset.order.require(name, without.get(name, ""))
    for label, names in steps.column_names().items():
        steps.task.column_names.setdefault(label, names)


def running_returns(steps: Transitions, settings: Any) -> tuple[np.ndarray, Units]:
    """The discounted sum of each episode's rewards so far, as `normalize_rewards` follows it."""
    rewards = steps.dataset.rewards.astype(np.float64)
    rewards = np.clip(rewards, -1, 1) if settings.clip_rewards else rewards
    pairs = zip(rewards, settings.gamma * ~steps.first, strict=True)
    sums = itertools.accumulate(pairs, lambda total, x: x[0] + x[1] * total, initial=0.0)
    returns = np.fromiter(sums, np.float64)[1:]
    return returns, Units(np.sqrt(np.mean(rewards**2)), np.abs(returns).mean())


def adapt(experience: Experience, steps: Transitions, returns: np.ndarray) -> None:
    """Add a dataset to the statistics that normalise observations and rewards."""
    experience.scale_reward.add_returns(returns)
    if experience.policy.preprocessor.width:
        for rollout in logged_rollouts(steps, experience.policy, np.arange(len(returns))):
            experience.adapt_observations(rollout)


def split(steps: Transitions, share: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and those held out: whole episodes if there are enough, or the last."""
    if not (isinstance(share, int | float) and 0 <= share < 1):
        raise SettingsError(f"validation_split must be at least 0 and below 1, not {share!r}.")
    rows, run = np.arange(len(steps.first)), np.cumsum(steps.first)
    if run[-1] * share >= 1:
        held = np.floor(run * share + 1e-9) > np.floor((run - 1) * share + 1e-9)
    else:
        held = rows >= len(rows) - int(len(rows) * share)
    return rows[~held], rows[held]


def cloning_sampler(experience: Experience) -> Sampler:
    settings, policy = experience.settings, experience.policy
    rows = settings.rows_per_update()
    sizes = BatchShape(rows, 1, settings.gamma)
    if policy.memory:
        length = settings.steps_per_sequence()
        sizes = sizes._replace(length=length, burn_in=getattr(settings, "burn_in", length))
    return Sampler(policy, sizes, tf.identity)


def _scaled(experience: Experience, size: float) -> tf.Tensor:
    """One of `Units` as the critic sees it. Where a log gives none, it is the critic's own 1."""
    one = tf.constant(1.0)
    return float(size) / experience.scale_reward.unscaled(one) if size else one


def cloning_loss(experience: Experience, batch: Any, units: Units, training: bool) -> list[Any]:
    """The mean loss of the policy's best actions, and that of its spread."""
    policy = experience.policy
    features = policy.encoder(batch.observation, training=training)
    output = tf.cast(policy.network(features, training=training), tf.float32)
    unit = _scaled(experience, units.reward)
    losses = (
        policy.head.imitation_loss(output, batch.action_mask, batch.action, unit),
        policy.head.spread_loss(output, batch.action),
    )
    return [tf.reduce_mean(batch.weight * loss) for loss in losses]


def cloning_weight(experience: Experience, units: Units) -> Any:
    """What makes `cloning_loss` as large as the agent's own, whatever the rewards' scale."""
    if isinstance(experience.policy.head, QValues):
        return tf.square(_scaled(experience, units.reward))  # Beside a squared error of values.
    # Beside an actor's value, or beside advantages, which have no unit.
    return _scaled(experience, units.value) if isinstance(experience, Replay) else 1.0
