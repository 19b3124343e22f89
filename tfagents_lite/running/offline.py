"""Training from a dataset: its buffers, the choice of conservatism, and the trainer."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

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
from tfagents_lite.experience.placing import is_too_large, new_buffer
from tfagents_lite.experience.replay import ReplayBatch
from tfagents_lite.experience.transfer import (
    add_logged,
    log_capacity,
    log_layout,
    logged_rollouts,
)
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.learner import Learner, Penalty
from tfagents_lite.policy import Actor
from tfagents_lite.running.cloning import (
    Demonstrations,
    Imitation,
    RewardSizes,
    cloning_loss,
    cloning_weight,
)
from tfagents_lite.running.fit import Trainer
from tfagents_lite.settings import GradientSettings, ReplaySettings
from tfagents_lite.state import StateDict, Stored
from tfagents_lite.values import Totals

# With a smaller share of distinct rows than this, new rows would often equal old ones.
_DISTINCT = 0.999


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
        self.sizes = learner.placement.unreplicated(
            lambda: RewardSizes(*(tf.Variable(1.0, trainable=False) for _ in RewardSizes._fields))
        )
        learner.programs.know("sizes", self.sizes._asdict())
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
            self._learn_with(0.0, 0)

    def _learn_with(self, conservatism: float, rows: int) -> None:
        self.conservatism, self.rows = conservatism, rows
        if isinstance(self.experience.settings, ReplaySettings):
            self.learner.tunables.conservatism.assign(conservatism)

    def constants(self) -> tuple[Any, ...]:
        """What traces take from here as it stands, and never read again."""
        source, penalized = self._traced_for, self.learner.penalty_for is not None
        return source, penalized, source == "demonstrations" and self.demonstrations.constants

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
        if on_host := any(is_too_large(layout, placement) for layout in layouts):
            self.learner.programs.limit_to(Jit.UPDATE)
        buffers = [new_buffer(layout, placement, on_host) for layout in layouts]
        for buffer, rows in zip(buffers, parts, strict=True):
            add_logged(buffer, steps, self._actor.policy, rows)
        sizes = self.adapt(steps)
        for variable, size in zip(self.sizes, sizes, strict=True):
            variable.assign(size)
        if cloning:
            self.demonstrations.keep(steps, parts[0], sizes)
        weight = 0.0
        if isinstance(settings, ReplaySettings) and not cloning:
            given = settings.conservatism
            weight = chosen_conservatism(steps) if given is None else given
        self._switch_to(source, self._conservative if weight and self.adds_penalty else None)
        self.buffers = buffers
        self._learn_with(weight, len(steps.dataset))
        for number, buffer in enumerate(buffers):
            self.learner.programs.know(f"dataset/{number}", buffer.variables)

    def _conservative(self, batch: ReplayBatch) -> Penalty:
        experience, sizes = self.experience, self.sizes
        return Penalty(
            experience.policy,
            # In training mode, as the agent's own loss is. Batch-norm makes the two modes differ.
            lambda: cloning_loss(experience, batch, sizes, True)[0],
            experience.tunables.conservatism * cloning_weight(experience, sizes),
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
        key = learner.key("replay", learner.updates)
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
