"""Putting an agent together from what its `build` chose."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.agent.envs import AgentEnvs, StoredEnv
from tfagents_lite.agent.goals import goals_of
from tfagents_lite.agent.models import ModelMaker
from tfagents_lite.agent.offline import Offline
from tfagents_lite.agent.own_loop import OwnLoop
from tfagents_lite.agent.searching import SearchTrainer
from tfagents_lite.agent.stepping import StepTrainer
from tfagents_lite.compute.calls import Calls, holding
from tfagents_lite.compute.placement import Jit
from tfagents_lite.errors import SpaceError, UsageError
from tfagents_lite.experience import Experience, Generations
from tfagents_lite.exploration import Exploration
from tfagents_lite.learning.learner import Learner
from tfagents_lite.networks import seeded
from tfagents_lite.ops import derive_seed, stream_key
from tfagents_lite.policies.actor import Actor
from tfagents_lite.preprocessing import Tensors
from tfagents_lite.spaces.actions import UnfitActionsError
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import State, Stored


class Parts:
    """What `fit`, saving and `configure` work on. `configure` assembles them again in place."""

    def __init__(self, stored_env: StoredEnv | None = None) -> None:
        self.stored_env = stored_env
        self.preset_steps: int | None = None
        self.score: dict[str, Any] | None = None
        """The last evaluation, for an export's card."""
        self.building = False

    def assemble(self, agent: Any, envs: AgentEnvs, seed: int, reusable: Mapping[Any, Any]) -> None:
        self.agent, self.envs, self.settings = agent, envs, envs.settings
        self.learner = learner = Learner(agent, self.settings, seed)
        learner.goals = functools.cache(functools.partial(goals_of, envs))
        self.chosen: dict[type, Any] = {}
        """The exploration and the experience that `build` has assigned."""
        self._trainer: StepTrainer | SearchTrainer | None = None
        before = set(vars(agent))
        with learner.placement.scope(), seeded(derive_seed(seed, "weights")):
            self.models = ModelMaker(self.settings, envs.task, reusable)
            learner.preprocessor, self.building = self.models.preprocessor, True
            try:
                agent.build()
                self._connect()
            except UnfitActionsError as error:
                raise SpaceError(f"{type(agent).__name__} {error.need}") from None
            finally:
                self.building, self.models.reusable = False, {}
        self.from_build = set(vars(agent)) - before

    def _connect(self) -> None:
        learner, agent = self.learner, self.agent
        self.call = Calls(learner.placement, learner.attributes().models(), learner.runner.eager)
        learner.targets.require_schedule()
        if Experience not in self.chosen or not hasattr(agent, "policy"):
            return
        self.experience: Experience = self.chosen[Experience]
        self.actor = Actor(agent.policy, self.chosen.get(Exploration, Exploration()))
        self.experience.attach(learner, self.actor, self.call, self.models.once)
        self.own_loop = OwnLoop(learner, self.actor, self.call)
        self.offline = Offline(learner, self.actor, self.experience)
        if getattr(self.settings, "goals_per_real", 0) and (
            self.envs.at_hand or not self.envs.name
        ):
            learner.goals()  # Fails now if the env lacks a part.
        resumed = self.stored_env is not None or bool(self.models.reusable)
        self.envs.require_shares(self.experience.staleness is not None, resumed)
        searches = isinstance(self.experience, Generations)
        if searches == (Exploration in self.chosen):
            need = "explores with whole policies, so it takes no" if searches else "needs a"
            raise UsageError(f"{type(self.experience).__name__} {need} self.exploration.")
        if isinstance(self.experience, Generations):
            self._trainer = SearchTrainer(
                learner, self.actor, self.experience, self.envs, lambda: agent.stop_training
            )
        else:
            self._trainer = StepTrainer(learner, self.actor, self.experience, self.envs)

    def require_whole(self) -> "Parts":
        if self._trainer is None:
            raise UsageError(
                f"{type(self.agent).__name__}.build must set self.policy, self.exploration and "
                "self.experience. Or subclass an algorithm, such as tfl.DQN or tfl.A2C."
            )
        return self

    @property
    def trainer(self) -> StepTrainer | SearchTrainer:
        self.require_whole()
        assert self._trainer is not None
        return self._trainer

    def describe_loop(self) -> str:
        """How the envs are reached, for the first line of `fit`."""
        self.learner.notice_freezing()
        runner, settings = self.learner.runner, self.settings
        if settings.workers:
            return f"on {settings.workers} workers"
        if self.envs.maker.tensor_env is not None:
            return "inside the XLA program" if runner.jit == Jit.LOOP else "inside the graph"
        return "through the XLA bridge" if runner.can_call_python() else "through the fallback"

    def actions(self, fields: Arrays, draw: int | None = None) -> Arrays:
        """The results of the best action for each row, or with the number of a `draw` a sample."""
        actor = self.require_whole().actor
        if draw is None:
            return self.call("act", actor.best, fields)
        inputs = {**fields, "_draw": np.array(draw, np.int64)}
        return self.call(
            "sample", lambda x: actor.sample(x, stream_key(0, "sample", x["_draw"])), inputs
        )

    def explore(self, fields: Arrays) -> Arrays:
        if isinstance(self.experience, Generations):
            raise UsageError(
                f"{type(self.agent).__name__} explores with whole policies, not single actions. "
                "Call ask(), then act(observation, member=i), then tell(returns)."
            )
        return self.own_loop.explore(fields)

    def access_envs(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        holding.refuse()
        if kind == "forget":
            self.envs.changes.forget(name)
            return []
        self.learner.notice_freezing()
        with self.learner.placement.scope():
            pool = self.trainer.worker_pool() if self.settings.workers else self.envs.batch.pool
        results: list[Any] = pool.access(kind, name, values)
        self.envs.note_access(kind, name, values)
        return results

    def value(self, fields: Tensors) -> tf.Tensor:
        """The algorithm's estimate, in the units of scaled rewards."""
        policy = self.agent.policy
        return self.agent.estimate_value(policy.features_of(fields)[0], policy.mask_of(fields))

    def state(self, replay: bool) -> State:
        """All the state that the algorithm's attributes do not hold."""
        running = self.trainer.state() | self.own_loop.state() | self.offline.state(replay)
        return self.learner.state() | self.experience.state(replay) | running

    def restore(self, stored: Stored) -> None:
        stored.assign(self.learner.state())
        for part in (self.trainer, self.own_loop, self.experience, self.offline):
            part.restore(stored)

    def close(self) -> None:
        self.learner.runner.drop_programs()
        self.envs.close()
