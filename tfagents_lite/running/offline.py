"""Training from a dataset: behaviour cloning, and offline updates that stay near the log."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.errors import SettingsError
from tfagents_lite.experience import Experience, Replay
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.experience.coverage import untried_shares
from tfagents_lite.experience.cutoff import fair_rows
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.replay import BatchShape, ReplayBatch, Sampler, needs_host, new_buffer
from tfagents_lite.experience.transfer import (
    add_logged,
    buffer_state,
    log_capacity,
    log_layout,
    logged_rollouts,
    restore_buffer,
)
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.heads import QValues
from tfagents_lite.learner import Learner, Penalty
from tfagents_lite.ops import stream_key
from tfagents_lite.optimizers import KerasSchedule, Optimizers, safe_step
from tfagents_lite.policy import Actor
from tfagents_lite.running.fit import Trainer
from tfagents_lite.settings import GradientSettings, ReplaySettings
from tfagents_lite.state import StateDict, Stored, as_array, prefixed
from tfagents_lite.values import Totals, means

_HELD_OUT_ROWS = 4096
_DISTINCT = 0.999
# Demonstrations go into checkpoints, so only this much of them is kept.
_DEMONSTRATION_BYTES = 2**25
# Over `cloning_steps`, the cloning loss's weight falls geometrically between these.
_FIRST_WEIGHT, _LAST_WEIGHT = 10.0, 0.01
# A Q-network needs more: its first TD errors are far larger than the gaps between its actions.
_Q_NETWORK_FACTOR = 100.0


class RewardSizes(NamedTuple):
    """The size of a typical reward and of a typical discounted return, in the env's units.

    Both are 0 for a log without rewards.
    """

    reward: float
    value: float


def _chosen_n_step(settings: ReplaySettings) -> bool:
    """Whether the user asked for n-step returns. Under the default, one-step returns will do."""
    fields, given = type(settings).model_fields, settings.model_fields_set
    # `load` and `configure` give every setting.
    named = "n_step" in given and given != fields.keys()
    return bool(settings.n_step > 1 and (named or settings.n_step != fields["n_step"].default))


def accept_log(steps: Transitions, settings: GradientSettings, cloning: bool) -> None:
    """Refuse a log whose order does not suit the settings. Otherwise note its columns' names."""
    replay = None if cloning or not isinstance(settings, ReplaySettings) else settings
    needs = {
        "frame_stack": steps.task.frame_stack > 1,
        "memory": settings.has_memory,
        "hindsight": replay and replay.hindsight,
        "n_step": replay and _chosen_n_step(replay),
    }
    without = {"hindsight": ", or set hindsight=0", "n_step": ", or set n_step=1"}
    for name in filter(needs.get, needs):
        steps.dataset.order.require(name, without.get(name, ""))
    for label, names in steps.column_names().items():
        steps.task.column_names.setdefault(label, names)


def running_returns(
    steps: Transitions, settings: GradientSettings
) -> tuple[np.ndarray, RewardSizes]:
    """The discounted sum of each episode's rewards so far, as `normalize_rewards` follows it."""
    rewards = steps.dataset.rewards.astype(np.float64)
    rewards = np.clip(rewards, -1, 1) if settings.clip_rewards else rewards
    pairs = zip(rewards, settings.gamma * ~steps.first, strict=True)
    sums = itertools.accumulate(pairs, lambda total, x: x[0] + x[1] * total, initial=0.0)
    returns = np.fromiter(sums, np.float64)[1:]
    return returns, RewardSizes(np.sqrt(np.mean(rewards**2)), np.abs(returns).mean())


def chosen_conservatism(steps: Transitions) -> float:
    """0 for a log that tries everything, and enough to clone one that never explores."""
    wholes, parts = untried_shares(steps)
    # A tenth may seem untried by chance. Continuous actions that cover half of their range are
    # often those of several policies, and a clone would average them.
    ramp = (0.1, 0.7) if steps.task.actions.discrete else (0.5, 0.8)
    sparse, narrow = np.interp(wholes, (0.1, 1), (0, 1)), np.interp(parts, ramp, (0, 1))
    return round(float(0.4 * sparse + 10 * narrow**2), 2)


def _telling_ids(dataset: Dataset) -> np.ndarray:
    """Hashes of the rows' contents, unless new rows would often have the same ones."""
    contents, contexts = dataset.row_ids()
    distinct = len(np.unique(contents)) >= _DISTINCT * len(contents)
    return contents if distinct else contexts


def _split_rows(steps: Transitions, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and those held out: whole episodes if there are enough, or the last."""
    rows, run = np.arange(len(steps.first)), np.cumsum(steps.first)
    if run[-1] * share >= 1:
        held = np.floor(run * share + 1e-9) > np.floor((run - 1) * share + 1e-9)
    else:
        held = rows >= len(rows) - int(len(rows) * share)
    return rows[~held], rows[held]


def cloning_sampler(experience: Experience[GradientSettings]) -> Sampler:
    settings, policy = experience.settings, experience.policy
    rows = settings.rows_per_update()
    shape = BatchShape(rows, 1, settings.gamma)
    if policy.memory:
        length = settings.steps_per_sequence()
        shape = shape._replace(length=length, burn_in=getattr(settings, "burn_in", length))
    return Sampler(policy, shape, tf.identity)


def _scaled(experience: Experience[GradientSettings], size: float) -> tf.Tensor:
    """A reward or a return as the critic sees it, or 1 if the log has no rewards."""
    one = tf.constant(1.0)
    return float(size) / experience.scale_reward.unscaled(one) if size else one


def cloning_loss(
    experience: Experience[GradientSettings], batch: ReplayBatch, sizes: RewardSizes, training: bool
) -> list[Any]:
    """The mean loss of the policy's best actions, and that of its spread."""
    policy = experience.policy
    features = policy.encoder(batch.observation, training=training)
    output = tf.cast(policy.network(features, training=training), tf.float32)
    unit = _scaled(experience, sizes.reward)
    losses = (
        policy.head.imitation_loss(output, batch.action_mask, batch.action, unit),
        policy.head.spread_loss(output, batch.action),
    )
    return [tf.reduce_mean(batch.weight * loss) for loss in losses]


def cloning_weight(experience: Experience[GradientSettings], sizes: RewardSizes) -> Any:
    """The factor that puts `cloning_loss` on the scale of the agent's own loss."""
    if isinstance(experience.policy.head, QValues):
        return tf.square(_scaled(experience, sizes.reward))  # Its loss is a squared error.
    # A replay agent's actor loss is a value. Advantages have no unit.
    return _scaled(experience, sizes.value) if isinstance(experience, Replay) else 1.0


class Imitation:
    """Behaviour cloning. It has its own optimizer, so that the agent's keep no state from it."""

    def __init__(
        self,
        learner: Learner,
        experience: Experience[GradientSettings],
        agent_optimizer: Callable[[], keras.Optimizer],
    ) -> None:
        """Its learning rate follows that of `agent_optimizer()`."""
        self._learner, self._experience, self._policy = learner, experience, experience.policy
        self._settings, self._agent_optimizer = experience.settings, agent_optimizer
        self._optimizers = Optimizers(self._settings.optimizer, self._settings.rates())
        self._held: dict[str, Any] = {}
        self._saved: dict[str, np.ndarray] = {}
        self._own_schedule = isinstance(self._settings.learning_rate, KerasSchedule)

    def prepare(self) -> None:
        """Make the optimizer, or make it anew if weights were frozen."""
        if not self._held:
            made = self._optimizers.make([self._policy], None if self._own_schedule else 1.0)
            self._held["optimizer"] = made
            if [x.shape for x in self._saved.values()] == [tuple(x.shape) for x in made.variables]:
                for variable, value in zip(made.variables, self._saved.values(), strict=True):
                    variable.assign(value)
        self._optimizers.renew(self._held)

    def refuse_zero_rate(self) -> None:
        learner = self._learner
        step = learner.timeline_step
        if self._own_schedule:  # It counts this optimizer's updates.
            with learner.placement.scope():
                self.prepare()
            self._optimizers.refuse_zero_rates(step)
        else:
            learner.optimizers.refuse_zero_rates(step, only=self._agent_optimizer())

    def update(self, buffer: Buffer, sizes: RewardSizes) -> None:
        learner, optimizer = self._learner, self._held["optimizer"]
        key = stream_key(learner.seed, "imitate", learner.offline_updates)
        batch = cloning_sampler(self._experience).draw(buffer, key).batch

        def step(batch: ReplayBatch) -> None:
            def loss() -> tuple[tf.Tensor, tf.Tensor]:
                best, spread = cloning_loss(self._experience, batch, sizes, True)
                return best + spread, best

            limit = self._settings.max_gradient_norm
            (_, best), norm, finite = safe_step(loss, [self._policy], optimizer, limit)
            learner.metrics.add_update(
                finite, {"loss/imitation": best, "train/gradient_norm": norm}
            )

        def placed(batch: ReplayBatch) -> None:
            if not self._own_schedule:
                # Schedules and Keras's callbacks move the rate of the agent's optimizer.
                learner.optimizers.apply_schedules(learner.steps + learner.offline_updates)
                optimizer.learning_rate.assign(self._agent_optimizer().learning_rate)
            learner.placement.per_replica(step, batch)

        learner.programs.update_program("imitate", placed)(batch)

    def held_out_loss(self, buffer: Buffer, sizes: RewardSizes) -> dict[str, float]:
        """The cloning loss on held-out rows, which are the same each time."""
        sampler = cloning_sampler(self._experience)

        def loss(draw: tf.Tensor) -> tf.Tensor:
            batch = sampler.draw(buffer, stream_key(0, "held out", draw)).batch
            return cloning_loss(self._experience, batch, sizes, False)[0]

        draws = -(-min(_HELD_OUT_ROWS, 4 * len(buffer)) // sampler.sizes.rows)
        with self._learner.placement.scope():
            program = self._learner.programs.get("held_out", loss, None)
            total = sum(float(program(tf.constant(draw, tf.int64))) for draw in range(draws))
        return means({"loss/held_out": (total, draws)})

    def use_averages(self) -> None:
        with self._learner.placement.scope():
            if self._optimizers.use_averages():
                self._learner.targets.copy()

    def state(self) -> StateDict:
        arrays = self._held["optimizer"].variables if self._held else self._saved.values()
        return prefixed("offline/optimizer", {str(i): as_array(x) for i, x in enumerate(arrays)})

    def restore(self, stored: Stored) -> None:
        if "optimizer" not in stored.changed:
            self._saved = stored.under("offline/optimizer").arrays()


class Demonstrations:
    """Lets `fit` keep cloning after `imitate`, with a falling weight, while the critic learns."""

    def __init__(
        self, learner: Learner, actor: Actor, experience: Experience[GradientSettings]
    ) -> None:
        self._learner, self._actor, self._experience = learner, actor, experience
        self._settings = experience.settings
        self._buffer: Buffer | None = None
        self._began, self._sizes = 0, RewardSizes(1.0, 1.0)

    def _allocate(self, capacity: int) -> Buffer:
        layout = log_layout(self._actor, capacity)
        self._buffer = self._learner.placement.unreplicated(lambda: Buffer(layout))
        return self._buffer

    def keep(self, steps: Transitions, rows: np.ndarray, sizes: RewardSizes) -> None:
        fitting = int(_DEMONSTRATION_BYTES / log_layout(self._actor, 1000).bytes * 1000)
        rows = rows[: max(fitting, 1)]
        add_logged(self._allocate(log_capacity(steps, rows)), steps, self._actor.policy, rows)
        self._sizes = sizes

    def begin(self) -> None:
        self._began = int(self._learner.steps.numpy())

    def steps_left(self) -> int:
        if self._buffer is None:
            return 0
        left = self._began + self._settings.cloning_steps - self._learner.steps.numpy()
        return max(int(left), 0)

    def penalty(self, _: object) -> Penalty:
        """The cloning loss on a batch of the demonstrations, whatever the update's own batch."""
        learner, experience = self._learner, self._experience
        assert self._buffer is not None
        key = stream_key(learner.seed, "demonstrations", learner.updates)
        batch = cloning_sampler(experience).draw(self._buffer, key).batch
        done = tf.cast(learner.steps - self._began, tf.float32) / self._settings.cloning_steps
        weight = _FIRST_WEIGHT * tf.pow(_LAST_WEIGHT / _FIRST_WEIGHT, done)
        weight *= _Q_NETWORK_FACTOR if isinstance(experience.policy.head, QValues) else 1.0
        return Penalty(
            experience.policy,
            lambda: cloning_loss(experience, batch, self._sizes, False)[0],
            weight * cloning_weight(experience, self._sizes),
        )

    def state(self) -> StateDict:
        if self._buffer is None or not self.steps_left():
            return {}
        facts = np.array([self._buffer.layout.rows, self._began, *self._sizes], np.float64)
        return {"running/cloning": facts} | prefixed(
            "replay/demonstrations", buffer_state(self._buffer)
        )

    def restore(self, stored: Stored) -> None:
        if steps := stored.under("replay/demonstrations"):
            capacity, began, *sizes = stored["running/cloning"].tolist()
            self._began, self._sizes = int(began), RewardSizes(*sizes)
            buffer = self._allocate(int(capacity))
            restore_buffer(buffer, steps, buffer.layout)


class Offline:
    """What an agent keeps of datasets: the last one's buffers, and the state of cloning."""

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Experience[GradientSettings],
        optimizer: Callable[[], keras.Optimizer],
    ) -> None:
        self.learner, self._actor, self.experience = learner, actor, experience
        self.imitation = Imitation(learner, experience, optimizer)
        self.demonstrations = Demonstrations(learner, actor, experience)
        self.buffers: list[Buffer] = []
        """The steps to train on, followed by any that are held out."""
        self.sizes = RewardSizes(1.0, 1.0)
        self.conservatism, self.rows = 0.0, 0
        """The weight in force and the size of the dataset, while `fit_offline` learns from one."""
        self.adds_penalty = True
        """False if `train_step` applies the conservatism itself."""
        self.trained_rows = np.empty(0, np.uint32)
        """The sorted hashes of all rows learnt from, by which an estimate leaves them out."""
        # The fingerprints of the datasets that the normalisers have taken in.
        self._seen: list[str] = []
        # What the traced programs train on: a dataset, demonstrations beside an env, or None.
        self._traced_for: Hashable = None

    def _switch_to(self, source: Hashable, penalty: Callable[[Any], Penalty] | None) -> None:
        if source != self._traced_for:
            self.learner.programs.drop()
            self._traced_for, self.learner.penalty_for, self.buffers = source, penalty, []
            self.conservatism, self.rows = 0.0, 0

    def go_online(self) -> int:
        """Prepare to learn from an env. Returns for how many more steps updates will also clone."""
        if left := self.demonstrations.steps_left():
            self._switch_to("demonstrations", self.demonstrations.penalty)
        else:
            self._switch_to(None, None)
        return left

    def adapt(self, steps: Transitions) -> RewardSizes:
        """Add a dataset, once, to the statistics that normalise observations and rewards."""
        experience, policy = self.experience, self.experience.policy
        returns, sizes = running_returns(steps, experience.settings)
        if steps.fingerprint not in self._seen:
            with self.learner.placement.scope():
                experience.scale_reward.add_returns(returns)
                if policy.preprocessor.width:
                    for rollout in logged_rollouts(steps, policy, np.arange(len(returns))):
                        experience.adapt_observations(rollout)
            self._seen.append(steps.fingerprint)
            self.trained_rows = np.union1d(self.trained_rows, _telling_ids(steps.dataset))
        return sizes

    def load(self, steps: Transitions, validation_split: float | None) -> None:
        """Fill `buffers`, unless they hold these steps. Only cloning has a `validation_split`."""
        source, cloning = (steps.fingerprint, validation_split), validation_split is not None
        if source == self._traced_for:
            return
        placement, settings = self.learner.placement, self.experience.settings
        if validation_split is None:
            parts = [fair_rows(steps.dataset)]
        else:
            parts = [rows for rows in _split_rows(steps, validation_split) if len(rows)]
        columns = {} if cloning else self.experience.columns
        layouts = [log_layout(self._actor, log_capacity(steps, rows), columns) for rows in parts]
        self._switch_to(None, None)  # Frees the last dataset's buffers first.
        if any(needs_host(layout, placement) for layout in layouts):
            self.learner.programs.limit_to(Jit.UPDATE)
        buffers = [new_buffer(layout, placement) for layout in layouts]
        for buffer, rows in zip(buffers, parts, strict=True):
            add_logged(buffer, steps, self._actor.policy, rows)
        self.sizes = self.adapt(steps)
        if cloning:
            self.demonstrations.keep(steps, parts[0], self.sizes)
        weight = 0.0
        if isinstance(settings, ReplaySettings) and not cloning:
            given = settings.conservatism
            weight = chosen_conservatism(steps) if given is None else given
        conservative = functools.partial(self._conservative, weight)
        self._switch_to(source, conservative if weight and self.adds_penalty else None)
        self.buffers, self.conservatism, self.rows = buffers, weight, len(steps.dataset)

    def _conservative(self, weight: float, batch: ReplayBatch) -> Penalty:
        experience, sizes = self.experience, self.sizes
        return Penalty(
            experience.policy,
            # In training mode, as the agent's own loss is. Batch-norm makes the two modes differ.
            lambda: cloning_loss(experience, batch, sizes, True)[0],
            weight * cloning_weight(experience, sizes),
        )

    def state(self, replay: bool) -> StateDict:
        if not self._seen:
            return {}
        seen = np.array([list(bytes.fromhex(x)) for x in self._seen], np.uint8)
        own = {"offline/updates": self.learner.offline_updates, "offline/datasets": seen}
        own["offline/rows"] = self.trained_rows
        return own | self.imitation.state() | (self.demonstrations.state() if replay else {})

    def restore(self, stored: Stored) -> None:
        if "offline/datasets" in stored:
            self._seen = [row.tobytes().hex() for row in stored["offline/datasets"]]
            if "offline/rows" in stored:
                self.trained_rows = stored["offline/rows"]
            stored.assign({"offline/updates": self.learner.offline_updates})
            self.imitation.restore(stored)
            self.demonstrations.restore(stored)


class DatasetTrainer(Trainer):
    """Clones the dataset's actions if it has a `validation_split`, and else runs `train_step`."""

    unit = "updates"

    def __init__(
        self, offline: Offline, steps: Transitions, validation_split: float | None = None
    ) -> None:
        super().__init__(offline.learner)
        self._offline, self._steps, self._split = offline, steps, validation_split
        self._cloning = validation_split is not None

    def last_step(self, count: int) -> int:
        return self.learner.timeline_step + count

    def _require_suitable(self) -> None:
        settings = self._offline.experience.settings
        if not self._cloning and isinstance(settings, ReplaySettings) and settings.prioritized:
            raise SettingsError(
                "fit_offline cannot use prioritized, since conservatism relies on the data's own "
                "proportions. Set prioritized=False."
            )
        if not self._cloning:
            self._steps.require_columns(self._offline.experience.columns)
        accept_log(self._steps, settings, self._cloning)

    def begin(self, last: int, info_keys: Sequence[str]) -> None:
        if info_keys:
            raise SettingsError("info_keys needs an env: a dataset has no info.")
        self._require_suitable()
        if last > self.learner.timeline_step and self._cloning:
            self._offline.imitation.refuse_zero_rate()
        elif last > self.learner.timeline_step:
            self.learner.optimizers.refuse_zero_rates(self.learner.timeline_step)

    def describe(self) -> tuple[str, str]:
        doing = "imitating" if self._cloning else "offline, from"
        return f"{doing} {len(self._steps.dataset):,} logged steps", ""

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        learner, offline = self.learner, self._offline
        self._require_suitable()  # A callback may have called configure.
        offline.load(self._steps, self._split)
        if self._cloning:
            offline.imitation.prepare()
        learner.offline = True
        try:
            learner.programs.get("offline", self._updates, Jit.LEARNING)(tf.constant(steps))
        finally:
            learner.offline = False
        if self._cloning:
            learner.targets.copy()
            offline.demonstrations.begin()
        return {}

    def _updates(self, count: tf.Tensor) -> None:
        learner, offline = self.learner, self._offline

        def update(done: tf.Tensor) -> tuple[tf.Tensor]:
            if self._cloning:
                offline.imitation.update(offline.buffers[0], offline.sizes)
            else:
                self._train_step()
            learner.offline_updates.assign_add(1)
            return (done + 1,)

        def unfinished(done: tf.Tensor) -> tf.Tensor:
            return (done < count) & learner.metrics.all_finite()

        tf.while_loop(unfinished, update, (tf.constant(0),), parallel_iterations=1)

    def _train_step(self) -> None:
        learner, replay = self.learner, self._offline.experience
        assert isinstance(replay, Replay)
        key = stream_key(learner.seed, "replay", learner.updates)
        replay.update(replay.sampler.draw(self._offline.buffers[0], key).batch)
        # Targets move as often per update as they do in `fit`.
        settings, done = replay.settings, learner.offline_updates
        per_rollout = settings.num_envs * settings.rollout_length
        before, after = ((done + x) * per_rollout // settings.updates_per_rollout for x in (0, 1))
        learner.targets.after_steps(before, after)

    def gauges(self) -> dict[str, float]:
        offline = self._offline
        offline.load(self._steps, self._split)
        if not self._cloning:
            return {"train/conservatism": offline.conservatism}
        held_out = offline.buffers[1:]
        return offline.imitation.held_out_loss(held_out[0], offline.sizes) if held_out else {}

    def finish(self, use_averages: Callable[[], object]) -> None:
        if self._cloning:
            self._offline.imitation.use_averages()
        else:
            use_averages()
