"""`Agent`: the methods that its users call."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf
from gymnasium import Space

from tfagents_lite.agent import assembly, changing, limits, presets, restarting, saving
from tfagents_lite.agent.authoring import Authoring
from tfagents_lite.agent.changing import ChangeRequest
from tfagents_lite.checkpoints.settings import encode_settings, redact_settings
from tfagents_lite.compiling import inside_xla
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience import Experience, Generations, Replay
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.exploration import Exploration
from tfagents_lite.ops import Tensors, derive_seed
from tfagents_lite.policy import Actor, Policy
from tfagents_lite.running.evaluation import Best, Evaluation
from tfagents_lite.running.fit import EnvTrainer, Fit, Trainer
from tfagents_lite.running.offline import DatasetTrainer, Offline, accept_log
from tfagents_lite.running.own_loop import OwnLoop
from tfagents_lite.running.playable import Choice, Playable, read_log
from tfagents_lite.running.recording import RecordOptions
from tfagents_lite.running.reports import History
from tfagents_lite.running.training_envs import LiveEnvs, StoredEnv, TrainingEnvs
from tfagents_lite.settings import AgentSettings, note_reads
from tfagents_lite.spaces.task import NEXT_STATE, Arrays, Memory, Task, read_state
from tfagents_lite.startup import require_own_threads
from tfagents_lite.state import Stateful
from tfagents_lite.values import means, read_seed, whole_number

# The attributes in which an agent keeps its parts.
_PARTS = (
    "_envs",
    "_learner",
    "_builder",
    "_acting",
    "_trainer",
    "_own_loop",
    "_offline",
    "_record",
)

_Settings = TypeVar("_Settings", covariant=True)


class _HasSettings(Protocol[_Settings]):
    """Lets a type checker see that `settings` is of the agent's own `Settings` class."""

    _envs: TrainingEnvs

    @property
    def Settings(self) -> type[_Settings]: ...


class Agent(Playable, Authoring):
    """The base of all agents. An algorithm gives it `Settings`, `build` and `train_step`.

    Args:
        env: A Gymnasium id, a Gymnasium or PettingZoo env, a function that returns one, a
            `VectorEnv`, a `tfl.envs.Environment`, or the id of a TensorFlow twin such as
            `"tf/CartPole-v1"`. Or a `tfl.Dataset`, for its spaces, masks, columns and labels.
        seed: Determines the whole run. By default one is drawn, and kept as `seed`.
        observation_space: With `action_space` and no env, for use in your own loop.
        action_space: See `observation_space`.
        masked: With no env, whether each observation comes with an `action_mask` argument.
        **settings: Fields of the agent's `Settings` class.
    """

    Settings: ClassVar[type[AgentSettings]] = AgentSettings
    reward_powers: ClassVar[dict[str, int]] = {"train/q_value": 1, "train/value": 1}
    """The logs of `train_step` that are put back into the env's units: 1 for a value, 2 for a
    squared error."""
    own_conservatism: ClassVar[bool] = False
    """Whether `train_step` applies `conservatism` itself, so that `minimize` adds nothing."""
    policy: Policy
    """The Keras model that acts, from raw observations to the env's actions."""
    exploration: Exploration
    experience: Experience
    optimizer: keras.Optimizer
    stop_training: bool
    """A callback sets this to end `fit`, as in Keras."""
    best: Best | None
    """The best evaluation so far, which `tfl.callbacks.Evaluate` keeps."""
    setting_changes: list[dict[str, Any]]
    """What `configure` and `load` have changed: `step`, `setting`, `before` and `after`."""
    unscored_step: int | None
    """The step whose evaluation was cut short, if any. The next `fit` makes up for it."""
    _acting: Actor
    _trainer: EnvTrainer
    _own_loop: OwnLoop
    _offline: Offline | None
    _record: saving.RunRecord
    _teammates: Callable[[], Mapping[tuple[str, ...], Any]] = dict

    def __init__(
        self,
        env: Any = None,
        *,
        seed: int | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        masked: bool = False,
        **settings: Any,
    ) -> None:
        require_own_threads()
        seed, given = read_seed(seed), self.Settings.read(type(self).__name__, settings)
        envs = TrainingEnvs(env, (observation_space, action_space), masked, given, seed)
        record = saving.RunRecord(isinstance(env, StoredEnv), set(settings))
        assembly.begin(self, envs, seed, record, reusable={})

    @classmethod
    def from_preset(cls, env_id: str, **overrides: Any) -> Self:
        """An agent with settings tuned for a known task. `fit()` then needs no step count."""
        preset = presets.find([base.__name__ for base in cls.__mro__], env_id)
        agent: Self = cls(env_id, **preset.with_overrides(overrides))
        agent._record.preset_steps = preset.steps
        return agent

    def fit(
        self,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
    ) -> History:
        """Train for `steps` more steps.

        Args:
            steps: The running total is rounded up to a whole rollout. An agent from
                `from_preset` defaults to the preset's budget.
            callbacks: Keras callbacks, such as those in `tfl.callbacks`.
            verbose: 0 is silent, 2 prints plain lines, and 1 or `"auto"` shows a bar if it can.
            steps_per_epoch: Callbacks get logs whenever `steps` passes a multiple of this.
                The default is about a hundredth of the run, and at least 1,000.
        """
        steps = self._record.preset_steps if steps is None else steps
        if steps is None:
            raise SettingsError("fit needs the number of steps, such as fit(50_000).")
        steps = whole_number("steps", steps, minimum=0)
        with self._fitting():
            fit = Fit(self, lambda: self._trainer, steps, callbacks, verbose, steps_per_epoch)
            history = fit.run()
        limits.warn_after_fit(self, history)
        return history

    def imitate(
        self,
        dataset: Dataset,
        updates: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
        validation_split: float = 0.1,
    ) -> History:
        """Clone the dataset's actions for `updates` more updates. It needs no env.

        It logs `loss/imitation`, and `loss/held_out` on the share `validation_split` of the
        episodes. The other arguments are as in `fit`. A later `fit` goes on cloning, ever
        less, for `cloning_steps`.
        """
        if self._offline is None:
            raise UsageError(f"{type(self).__name__} follows no gradient, so it cannot imitate.")
        if not (isinstance(validation_split, int | float) and 0 <= validation_split < 1):
            raise SettingsError(
                f"validation_split must be at least 0 and below 1, not {validation_split!r}."
            )
        trainer = self._dataset_trainer(dataset, validation_split)
        updates = whole_number("updates", updates, minimum=0)
        with self._fitting():
            return Fit(self, trainer, updates, callbacks, verbose, steps_per_epoch).run()

    def fit_offline(
        self,
        dataset: Dataset,
        updates: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
    ) -> History:
        """Make `updates` more updates from the dataset alone, in an agent with replay.

        The setting `conservatism` says how near to the logged actions the policy stays.
        The other arguments are as in `fit`. The agent's own replay is not touched.
        """
        self._replay_for("fit_offline")
        for name in ("cost_limit", "curiosity"):
            if (value := getattr(self.settings, name, None)) is not None and value is not False:
                raise SettingsError(
                    f"{name} acts on the policy's own episodes, and fit_offline plays none. "
                    "Turn it on afterwards, with agent.configure."
                )
        trainer = self._dataset_trainer(dataset, None)
        updates = whole_number("updates", updates, minimum=0)
        with self._fitting():
            return Fit(self, trainer, updates, callbacks, verbose, steps_per_epoch).run()

    def remember(self, dataset: Dataset) -> None:
        """Add the dataset to the replay. It counts no steps, so schedules do not move."""
        replay, steps = self._replay_for("remember"), read_log(dataset, self._envs.task)
        assert self._offline is not None
        accept_log(steps, replay.settings, cloning=False)
        replay.remember(steps)
        self._offline.adapt(steps)
        self._trainer.mark_break()
        self._own_loop.previous = {}

    @property
    def settings(self: _HasSettings[_Settings]) -> _Settings:
        """The frozen settings, with the defaults filled in."""
        return cast(_Settings, self._envs.settings)

    @property
    def seed(self) -> int:
        note_reads("seed")
        return self._learner.seed

    @property
    def steps(self) -> int:
        """Transitions seen so far, summed over the envs."""
        inside_xla.get_clear(self._learner.programs)
        return int(self._learner.steps.numpy())

    @property
    def requested_steps(self) -> int:
        """The steps asked for so far. `steps` is more by the rounding to a whole rollout."""
        return self._learner.requested

    @property
    def updates(self) -> int:
        """Calls of `train_step` so far."""
        inside_xla.get_clear(self._learner.programs)
        return int(self._learner.updates.numpy())

    @property
    def offline_updates(self) -> int:
        """Updates that `imitate` and `fit_offline` have made. They leave `steps` as it is."""
        return int(self._learner.offline_updates.numpy())

    @property
    def conservatism(self) -> float:
        """The weight that `fit_offline` is using: the setting, or what was chosen from the data.

        It is 0 on an env.
        """
        note_reads("conservatism")
        return 0.0 if self._offline is None else self._offline.conservatism

    @property
    def cost_limit(self) -> float | None:
        """The setting of that name, if the algorithm has it. `best` and `export` go by it."""
        return getattr(self.settings, "cost_limit", None)

    @property
    def offline_rows(self) -> int:
        """How many rows `fit_offline` is learning from, or 0 on an env."""
        return 0 if self._offline is None else self._offline.rows

    @property
    def timeline_step(self) -> int:
        """`steps` plus `offline_updates`: what logs, checkpoints and callbacks count by."""
        return self.steps + self.offline_updates

    @property
    def device(self) -> str:
        """Where the networks are, such as `"GPU:0"`."""
        return str(self._learner.placement)

    @property
    def observation_space(self) -> Space:
        """What `act` takes: the env's space, stacked on a new first axis under `frame_stack`."""
        return self._envs.task.observation_space

    @property
    def action_space(self) -> Space:
        return self._envs.task.actions.space

    @property
    def envs(self) -> LiveEnvs:
        """The training envs, with `call`, `get_attr` and `set_attr`, as for a curriculum."""
        return LiveEnvs(lambda *x: self._trainer.access_envs(*x), self.settings.num_envs)

    def describe(self) -> dict[str, Any]:
        """The names of the `agent` and its `env`, and the `seed`."""
        return {"agent": type(self).__name__, "env": self._envs.title, "seed": self.seed}

    def configure(
        self,
        env: Any = None,
        *,
        seed: int | None = None,
        replay: bool | None = None,
        **changes: Any,
    ) -> None:
        """Change settings in place, by the same rules as `tfl.load`.

        If a change is refused, the agent stays as it was.

        Args:
            env: Another env with the same spaces, to go on training in.
            seed: Determines the rest of the run.
            replay: Whether to keep the steps that the agent has stored. By default they stay,
                unless the env or its `env_kwargs`, `wrappers` or `reset_options` change.
            **changes: New values of settings that are not fixed.
        """
        changing.configure(self, env, ChangeRequest(changes, seed, replay))

    def restart(self, *, seed: int | None = None, **changes: Any) -> None:
        """Become what a new agent on this env would be, and keep the compiled programs.

        All that was learnt, stored and counted is dropped. If a change is refused, nothing is.

        Args:
            seed: By default the same as before.
            **changes: New values of any settings, fixed ones too.
        """
        restarting.restart(self, seed, changes)

    def _policy_memory(self) -> Memory | None:
        return self.policy.memory

    def _is_stochastic(self) -> bool:
        return self.policy.head.stochastic

    def _open_export(self, path: str | os.PathLike[str]) -> Playable:
        from tfagents_lite.serving.client import load_policy

        return load_policy(path)

    def _others(self) -> Mapping[tuple[str, ...], Any]:
        return self._teammates()

    def _act_from(
        self, observation: Any, mask: Any, deterministic: bool, given: Arrays
    ) -> tuple[Any, np.ndarray | None]:
        fields = self._envs.task.read(observation, mask, batched=False) | given
        if not deterministic and isinstance(self.experience, Generations):
            raise UsageError(
                f"{type(self).__name__} explores with whole policies, not single actions. "
                "Call ask(), then act(observation, member=i), then tell(returns)."
            )
        if deterministic:
            results = self._acting.act(fields)
        elif self._is_deterministic(None):
            results = self._own_loop.explore(fields)
        else:
            results = self._acting.act(fields, self._next_draw())
        return self._envs.task.member(results["action"][0]), results.get(NEXT_STATE)

    def _sample(self, observation: Any, mask: Any, given: Arrays) -> Choice:
        if not self._acting.knows_probabilities:
            raise UsageError(
                "sample needs a stochastic policy that knows its discrete actions' probabilities, "
                f"as in Bandit or PPO. {type(self).__name__}'s head, "
                f"{type(self.policy.head).__name__}, does not. Use act(deterministic=False)."
            )
        task = self._envs.task
        fields = task.read(observation, mask, batched=False) | given
        sent = self._acting.act(fields, self._next_draw())["action"]
        chance = self._acting.probability(fields, self._held(sent))
        return Choice(task.member(sent[0]), float(chance[0]))

    def _next_draw(self) -> int:
        self._learner.draws += 1
        return (derive_seed(self.seed, "choices") << 31) + self._learner.draws - 1

    def _held(self, sent: np.ndarray) -> np.ndarray:
        """A batch of the env's actions, as the agent holds them."""
        head = self.policy.head
        return head.from_encoded(head.actions.encode_rows(sent.reshape(len(sent), -1))[0])

    def _probability(self, task: Task, fields: Arrays, sent: np.ndarray) -> np.ndarray | None:
        actor = self._acting
        return actor.probability(fields, self._held(sent)) if actor.knows_probabilities else None

    def trained_rows(self) -> np.ndarray:
        """For tools such as `tfl.estimate_return`: sorted hashes of the rows it learnt from."""
        return super().trained_rows() if self._offline is None else self._offline.trained_rows

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        action_mask: Any = None,
        next_action_mask: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Take in one raw transition from your own loop. `update` learns from it.

        The step's `info` is needed only by an algorithm that takes a column from it.
        """
        seen, masks = (observation, next_observation), (action_mask, next_action_mask)
        step = self._own_loop.read(seen, masks, action, (reward, terminated, truncated), info)
        if step.first.any():
            self._trainer.mark_break()
        self.experience.add(step)
        self._learner.requested += 1

    def update(self) -> dict[str, float]:
        """Learn from what `observe` took in. Returns the logs, or `{}` if it is too early.

        An agent with replay makes one update, once past `warmup_steps`. A2C and PPO learn
        from each whole rollout that is waiting.
        """
        self._learner.refuse_if_diverged("train on")
        if self._offline is not None:
            self._offline.go_online()
        return means(self._learner.run(self.experience.train)[1])

    def _batch(
        self, observations: Any, mask: Any, state: Any, reward: Any, agent_id: Any
    ) -> Arrays:
        fields = self._envs.task.read(observations, mask, batched=True)
        rows = len(next(iter(fields.values())))
        fields |= self._identified(agent_id, rows)
        return fields | read_state(self.policy.memory, state, reward, rows)

    def predict(
        self,
        observations: Any,
        action_mask: Any = None,
        *,
        state: Any = None,
        reward: Any = None,
        agent_id: Any = None,
    ) -> dict[str, np.ndarray]:
        """The outputs of an export's `details` signature, for a batch of raw observations.

        An agent that was built from a table takes a table, or a list of rows, and gives labels.
        With memory it needs each row's `state`, and with `memory_inputs` perhaps its last `reward`.
        A policy of several agents needs one `agent_id`, or a list with each row's.
        """
        fields = self._batch(observations, action_mask, state, reward, agent_id)
        outputs, rows = (
            self._acting.call("details", self.policy.details, fields),
            self._envs.task.rows,
        )
        return rows.labelled(outputs) if rows else outputs

    def value(
        self,
        observations: Any,
        action_mask: Any = None,
        *,
        state: Any = None,
        reward: Any = None,
        agent_id: Any = None,
    ) -> np.ndarray:
        """The critic's estimate for each of a batch: max Q, V, or Q(s, policy(s)).

        It is in the units of the env's rewards. With memory it needs what `predict` does.
        """

        def value(fields: Tensors) -> Tensors:
            return {"value": self.experience.scale_reward.unscaled(self._scaled_value(fields))}

        if self.env_state_size:
            raise UsageError("With central_critic, a value depends on more than an observation.")
        fields = self._batch(observations, action_mask, state, reward, agent_id)
        return self._acting.call("value", value, fields)["value"]

    def evaluate(
        self,
        env: Any = None,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool | None = None,
        options: Mapping[str, Any] | None = None,
        opponent: Any = None,
    ) -> Evaluation:
        """Score the policy on raw rewards, without touching its training.

        Args:
            env: Where to play. By default, new copies of the agent's env, with the values that
                `envs.set_attr` has set.
            episodes: How many to play.
            seed: Determines the episodes. By default they are new each time.
            max_steps: Cuts each episode. The default is the env's time limit, or 30,000.
            deterministic: False samples the actions, if the policy is stochastic. By default
                they are sampled only in a `competitive` game.
            options: Passed to `reset`, in place of the setting `reset_options`.
            opponent: Plays the other agents of a PettingZoo env, with seats in turn: `"random"`,
                an agent, an export or its path, or a function from an observation to an action.
                In a `competitive` game the default is `"random"`.
        """
        with self.evaluator(env, opponent=opponent, options=options) as evaluator:
            return evaluator.run(episodes, seed, max_steps, deterministic)

    def _env_for(self, env: Any, extra: Mapping[str, Any], **shaping: Any) -> tuple[EnvMaker, Task]:
        return self._envs.for_evaluation(env, extra, **shaping), self._envs.task

    def _own_task(self) -> Task:
        return self._envs.task

    def _with_own_columns(self, options: RecordOptions) -> RecordOptions:
        def actor_columns(fields: Arrays, sent: np.ndarray) -> Arrays:
            return self._acting.columns_for(fields, self._held(sent))

        info_columns = {**options.info_columns, **self._builder.info_columns}
        return options._replace(info_columns=info_columns, actor_columns=actor_columns)

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> Arrays:
        if draw is not None and not self.policy.head.stochastic:
            raise UsageError(
                f"{type(self).__name__}'s policy is deterministic, so it cannot sample."
            )
        return self._acting.act(fields, draw)

    def _note_score(self, maker: EnvMaker, result: Evaluation) -> None:
        self._record.score = {
            "env": maker.title,
            "mean_return": result.mean_return,
            "std_return": result.std_return,
            "mean_cost": result.mean_cost,
            "episodes": len(result.returns),
            "updates": (self.updates, self.offline_updates),
        }

    def _in_subprocesses(self) -> bool:
        return self.settings.subprocess

    def named_weights(self) -> dict[str, keras.Variable]:
        """The variables behind `get_weights`, by names such as `"q_network/0"`."""
        return self._attributes().weights()

    def get_weights(self) -> list[np.ndarray]:
        """Every network's weights, with the targets' and the observation statistics."""
        return [np.array(weight) for weight in self._attributes().weights().values()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Take what `get_weights` gave. Optimizers, replay and counters stay as they are."""
        saving.require_shapes(mine := self.named_weights(), weights)
        self.experience.before_policy_changes()
        for weight, value in zip(mine.values(), weights, strict=True):
            weight.assign(value)
        self._learner.diverged, self._record.score = False, None

    @contextlib.contextmanager
    def using_best(self) -> Iterator[None]:
        """Temporarily use the weights of `best`, if there is one."""
        weights, diverged, score = self.get_weights(), self._learner.diverged, self._record.score
        try:
            if self.best is not None:
                self.set_weights(self.best.weights)
            yield
        finally:
            self.set_weights(weights)
            self._learner.diverged, self._record.score = diverged, score

    def use_averages(self) -> bool:
        """Put the averages of optimizers with `use_ema` into the weights. Returns if any has."""
        with self._learner.placement.scope():
            return self._learner.optimizers.use_averages()

    def get_config(self, redacted: bool = False) -> dict[str, Any]:
        """The settings as JSON values, which is how a checkpoint holds them: without secrets.

        With `redacted`, the text that your own env or wrapper is given is left out too.
        """
        config = encode_settings(dict(self.settings), self._builder.given)
        return redact_settings(config, self._envs.id) if redacted else config

    def save(self, path: str | os.PathLike[str], replay: bool = True) -> Path:
        """Write the whole training state to one file, atomically. `tfl.load` reads it."""
        return saving.save(self, path, replay)

    def export(
        self,
        base_path: str | os.PathLike[str],
        format: Literal["savedmodel", "onnx", "litert"] = "savedmodel",
        keep: int | None = None,
    ) -> Path:
        """Publish the policy as the next version under `base_path`, and return its path.

        Args:
            base_path: The folder that TF Serving watches.
            format: `"onnx"` gives `model.onnx`, `"litert"` `model.tflite`. Neither checks inputs.
            keep: Remove all but this many of the newest exports for the same env.
        """
        from tfagents_lite.serving.export import export

        self._learner.refuse_if_diverged("export")
        self._envs.refuse_normalizers(among=["NormalizeObservation"])
        card = saving.card(self)
        limits.warn_before_export(self, card["score"])
        with tf.device(self._learner.placement.device):
            return export(self.policy, Path(base_path), card, format, keep, self.trained_rows())

    def close(self) -> None:
        """Close the envs that the agent made, and stop its processes. It can still act."""
        self._learner.programs.drop()
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        env = self._envs.title or "no env"
        with tf.init_scope():  # AutoGraph's warnings ask for this while it traces.
            return f"<{type(self).__name__} on {env}, {self.steps:,} steps>"

    def _stateful_parts(self) -> list[Stateful]:
        """What a checkpoint holds beside the algorithm's attributes, in the order of restoring."""
        parts: list[Stateful] = [self._learner, self._trainer, self._own_loop, self.experience]
        return parts if self._offline is None else [*parts, self._offline]

    def _attributes(self) -> saving.Attributes:
        # The stored order puts the statistics of observations under this name.
        return saving.Attributes(vars(self) | {"_preprocessor": self._builder.preprocessor})

    def _notice_freezing(self, undecayed: Sequence[keras.Variable] = ()) -> None:
        """Make the programs and optimizers anew, if any layer was frozen or unfrozen since."""
        flags = self._builder.trainable_flags
        if flags is not None and not undecayed and all(x.trainable == was for x, was in flags):
            return
        self._learner.programs.drop()
        with self._learner.placement.scope(), self._builder.opened():
            self.trainable_changed()
            self._learner.optimizers.renew(vars(self), undecayed)
        assembly.name_variables(self)
        freezable = self._attributes().freezable().values()
        self._builder.trainable_flags = [(x, x.trainable) for x in freezable]

    def __setattr__(self, name: str, value: Any) -> None:
        builder, old = vars(self).get("_builder"), vars(self).get(name)
        if builder is not None and not builder.open:
            assembly.refuse_assignment(self, name)
        elif builder is not None and name in _PARTS:
            raise UsageError(f"An agent keeps one of its own parts as {name}. Choose another name.")
        super().__setattr__(name, value)
        # A subclass's `build` may replace an optimizer that its parent made.
        if isinstance(old, keras.Optimizer) and builder is not None and builder.open:  # noqa: SIM102
            if not any(old is held for held in self._attributes().held.values()):
                self._learner.optimizers.discard(old)

    @contextlib.contextmanager
    def _fitting(self) -> Iterator[None]:
        require_own_threads()
        self._learner.refuse_if_diverged("train on")
        self._learner.optimizers.refuse_assigned_rates()
        if self._builder.problem:
            raise SettingsError(f"{self._builder.problem} That takes a new agent.")
        self.experience.before_policy_changes()
        record, nested = self._record, self._record.fitting
        record.score, record.fitting = None, True
        try:
            yield
        finally:
            record.fitting = nested

    def _dataset_trainer(
        self, dataset: Dataset, validation_split: float | None
    ) -> Callable[[], Trainer]:
        steps = read_log(dataset, self._envs.task)
        return lambda: DatasetTrainer(cast(Offline, self._offline), steps, validation_split)

    def _replay_for(self, method: str) -> Replay:
        if not isinstance(self.experience, Replay):
            raise UsageError(
                f"{type(self).__name__} has no replay, so it cannot {method}. "
                "Use imitate, or IQL, Bandit, DQN, DDPG, TD3, SAC or XQC."
            )
        return self.experience

    def _scaled_value(self, fields: Tensors) -> tf.Tensor:
        features = self.policy.features_of(fields)[0]
        if self.env_state_size:
            features = tf.pad(features, [[0, 0], [0, self.env_state_size]])
        return self.estimate_value(features, self.policy.mask_of(fields))
