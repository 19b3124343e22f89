"""Putting an agent's parts together from what its `build` made."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.agent import reuse, saving
from tfagents_lite.agent.builder import Builder, Reusable
from tfagents_lite.compiling import CompilePlan
from tfagents_lite.errors import SettingsError, SpaceError, UsageError
from tfagents_lite.experience import Experience, Generations, Signal
from tfagents_lite.experience.base import Context
from tfagents_lite.exploration import Exploration
from tfagents_lite.learner import Algorithm, Learner
from tfagents_lite.models import seeded
from tfagents_lite.ops import derive_seed
from tfagents_lite.policy import Actor, Policy
from tfagents_lite.programs import ArrayCalls, Programs, Shelf
from tfagents_lite.running.games.trainer import GameTrainer, RandomGames
from tfagents_lite.running.generations import GenerationTrainer
from tfagents_lite.running.offline import Offline
from tfagents_lite.running.own_loop import OwnLoop
from tfagents_lite.running.steps import StepTrainer
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.settings import Kind, ReplaySettings
from tfagents_lite.spaces.actions import UnfitActionsError

if TYPE_CHECKING:
    from tfagents_lite.agent.agent import Agent


def begin(
    agent: "Agent",
    envs: TrainingEnvs,
    seed: int,
    record: saving.RunRecord,
    reusable: Reusable,
    shelf: Shelf | None = None,
) -> None:
    """Start a run from nothing. `restart` does this again."""
    agent.stop_training = False
    agent.best, agent.setting_changes, agent.unscored_step = None, [], None
    agent._record = record
    assemble(agent, envs, seed, reusable, shelf, resumed=record.loaded)


def assemble(
    agent: "Agent",
    envs: TrainingEnvs,
    seed: int,
    reusable: Reusable,
    shelf: Shelf | None,
    resumed: bool,
) -> None:
    """Call `build`, and make the parts around its networks. `configure` does this again."""
    name, settings, agent._envs = type(agent).__name__, envs.settings, envs
    step, in_env_units = partial(_step_to_trace, agent), partial(_in_env_units, agent)
    algorithm = Algorithm(name, step, in_env_units, agent._notice_freezing)
    retired = vars(agent)["_learner"].programs.handles() if "_learner" in vars(agent) else []
    programs = Programs(CompilePlan.of(settings), lambda: reuse.constants(agent), shelf, retired)
    agent._learner = Learner(algorithm, settings, seed, programs)
    inherited = agent.Settings.model_fields.keys() - saving.own_settings(type(agent))
    checked = {"critic", "q_network", *inherited}
    with agent._learner.placement.scope(), seeded(derive_seed(seed, "weights")):
        agent._builder = Builder(settings, envs.task, reusable, checked, agent._record.loaded)
        before = set(vars(agent))
        try:
            with agent._builder.opened():
                agent.build()
            agent._builder.attributes = set(vars(agent)) - before
            _check_build(agent)
            _connect(agent, resumed)
        except UnfitActionsError as error:
            raise SpaceError(f"{name} {error.need}") from None
        finally:
            agent._builder.reusable = {}


def _check_build(agent: "Agent") -> None:
    held, targets = vars(agent), agent._learner.targets
    experience = held.get("experience")
    if not (isinstance(experience, Experience) and isinstance(held.get("policy"), Policy)):
        raise UsageError(
            f"{type(agent).__name__}.build must set self.policy, self.exploration and "
            "self.experience. Or subclass an algorithm, such as tfl.DQN or tfl.A2C."
        )
    searches = isinstance(experience, Generations)
    if searches == isinstance(held.get("exploration"), Exploration):
        need = "explores with whole policies, so it takes no" if searches else "needs a"
        raise UsageError(f"{type(experience).__name__} {need} self.exploration.")
    if targets.pairs and targets.rate is None:
        raise UsageError("build made a target that would never move. Call schedule_targets.")
    for name, part in held.items():
        if isinstance(part, Signal) and not any(part is x for x in experience.signals):
            raise UsageError(f"{name} would have no effect. Give it to the experience's signals.")
    for name, target in held.items():
        model = held.get(source := name.removeprefix("target_"), target)
        paired = target is model or any(x is target and y is model for x, y in targets.pairs)
        if isinstance(target, keras.Layer) and isinstance(model, keras.Layer) and not paired:
            raise UsageError(
                f"{name} would not follow {source}. Make it with make_target, "
                "or rename it if it is no target network."
            )


def _connect(agent: "Agent", resumed: bool) -> None:
    envs, learner, builder = agent._envs, agent._learner, agent._builder
    experience = agent.experience
    settings, plan, models = envs.settings, learner.programs.plan, agent._attributes().models()
    exploration = getattr(agent, "exploration", None) or Exploration()
    calls = ArrayCalls(learner.programs, models, repr(agent.policy.head.get_config()))
    agent._acting = actor = Actor(agent.policy, exploration, calls, builder.actor_columns)
    name_variables(agent)
    _note_starting_weights(agent)
    experience.attach(
        Context(
            settings,
            learner,
            actor,
            agent.estimate_value,
            builder.once,
            envs.goals,
            builder.info_columns,
        )
    )
    learner.programs.limit_to(min(experience.jit_limit, plan.limit_for(models)))
    hindsight = isinstance(settings, ReplaySettings) and settings.hindsight
    if hindsight and (envs.is_given or not envs.name):
        envs.goals()  # Fails now if the env lacks a part.
    envs.require_even_shares(experience.staleness is not None, resumed)
    agent._own_loop = own_loop = OwnLoop(learner, actor, settings.num_envs, builder.info_columns)
    agent._offline = None
    if isinstance(experience, Generations):
        agent._trainer = GenerationTrainer(
            learner, actor, experience, envs, lambda: agent.stop_training
        )
        return
    agent._offline = offline = Offline(learner, actor, experience, lambda: agent.optimizer)
    offline.adds_penalty = not agent.own_conservatism

    def before_steps() -> int:
        own_loop.previous = {}
        return offline.go_online()

    parts = learner, actor, experience, envs, before_steps
    if envs.task.group is None:
        agent._trainer = StepTrainer(*parts)
    else:
        against_random = RandomGames(agent.evaluator, lambda: agent.stop_training)
        agent._trainer = GameTrainer(*parts, agent._others, against_random)


def _note_starting_weights(agent: "Agent") -> None:
    """Training changes a model object that the user gave, so a restart has to put it back."""
    if not agent._record.loaded:
        known = agent._record.starting_weights
        for model in agent._builder.given.values():
            known |= {id(x): (x, np.array(x)) for x in model.variables if id(x) not in known}


def name_variables(agent: "Agent") -> None:
    agent._learner.programs.know("agent", agent._attributes().state())
    agent._learner.programs.know("optimizer", agent._learner.optimizers.variables())


def _step_to_trace(agent: "Agent") -> Callable[[Any, tf.Tensor], Mapping[str, tf.Tensor]]:
    """A user's `train_step` goes through AutoGraph, as in Keras, to allow `if` on tensors."""
    built_in = [kind.train_step for kind in saving.built_in_bases(type(agent))]
    plain = getattr(agent.train_step, "__func__", None) in built_in
    if plain or tf.executing_eagerly() or agent._learner.placement.strategy:
        return agent.train_step
    converted: Callable[..., Any] = tf.function(agent.train_step)
    return converted


def _in_env_units(agent: "Agent", tag: str, value: tf.Tensor) -> tf.Tensor:
    for _ in range(agent.reward_powers.get(tag, 0)):
        value = agent.experience.scale_reward.unscaled(tf.cast(value, tf.float32))
    return value


def refuse_assignment(agent: "Agent", name: str) -> None:
    """Raise if an assignment outside `build` would not reach training."""
    built = name in agent._builder.attributes
    if name in ("exploration", "experience"):
        raise UsageError(f"An agent's {name} can only be set in build.")
    has_setter = getattr(getattr(type(agent), name, None), "fset", None)
    if has_setter or (name in vars(agent) and not built):
        return  # A subclass's own attribute or property.
    if name in agent.Settings.model_fields or name in ("env", "seed"):
        advice = f"Use agent.configure({name}=...)."
        if agent.Settings.declared_kind(name) == Kind.FIXED:
            advice = f"Nor can agent.configure change it: give {name} to a new agent."
        raise SettingsError(f"Assigning agent.{name} changes no setting. {advice}")
    if built and isinstance(vars(agent).get(name), keras.Layer | keras.Optimizer):
        raise SettingsError(
            f"agent.{name} cannot be replaced, since training and saving go on with the one "
            "that build made. Change its weights in place, or its settings with "
            "agent.configure."
        )
