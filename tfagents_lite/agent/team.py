"""`Team`: a policy for each group of a PettingZoo env's agents."""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import keras
import numpy as np

from tfagents_lite.agent import saving
from tfagents_lite.agent.agent import Agent
from tfagents_lite.checkpoints import archive
from tfagents_lite.checkpoints.archive import Manifest
from tfagents_lite.envs.games.play import Side
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.wrappers import ENV_SETTINGS
from tfagents_lite.errors import EnvError, SettingsError, UsageError
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import Best, Evaluation
from tfagents_lite.running.fit import Fit
from tfagents_lite.running.games.scoring import RANDOM, GameEvaluator, Lineup, is_random, sides_of
from tfagents_lite.running.games.team_trainer import TeamTrainer
from tfagents_lite.running.games.trainer import RandomGames
from tfagents_lite.running.hooks import refuse_rate_setters
from tfagents_lite.running.playable import Playable
from tfagents_lite.running.reports import History
from tfagents_lite.running.training_envs import SomeAgents, TrainingEnvs
from tfagents_lite.settings import AgentSettings
from tfagents_lite.state import prefixed
from tfagents_lite.values import read_seed, whole_number

TEAM = "tfagents_lite>Team"


class Member(NamedTuple):
    pattern: str
    agents: tuple[str, ...]
    policy: Any
    learns: bool


class Unsaved(NamedTuple):
    """Stands for a fixed member of a team that was loaded without it."""

    pattern: str

    def sides_in(self, *_: Any) -> dict[str, Side]:
        raise UsageError(
            f"A checkpoint does not hold the fixed member {self.pattern!r}. Give it again: "
            f"tfl.load(path, env, members={{{self.pattern!r}: ...}})."
        )


def opened(policy: Any) -> Any:
    """A fixed policy, loaded if it is the path of an export."""
    from tfagents_lite.serving.client import load_policy

    is_path = isinstance(policy, str | os.PathLike) and not is_random(policy)
    return load_policy(policy) if is_path else policy


def _is_algorithm(given: Any) -> bool:
    kind = given.func if isinstance(given, functools.partial) else given
    return isinstance(kind, type) and issubclass(kind, Agent)


def _groups(patterns: Sequence[str], agents: Sequence[str]) -> list[tuple[str, ...]]:
    """The agents of each pattern. One that matches several goes to the first."""
    groups, left = [], list(agents)
    for pattern in patterns:
        groups.append(tuple(x for x in left if x == pattern or fnmatch.fnmatchcase(x, pattern)))
        if not groups[-1]:
            raise SettingsError(
                f"The member {pattern!r} gets no agent. The env has {', '.join(agents):.200}."
            )
        left = [agent for agent in left if agent not in groups[-1]]
    if left:
        raise SettingsError(f"No member plays {left[0]}. Add one, such as {left[0]!r}: 'random'.")
    return groups


class Team:
    """Policies that train together in one PettingZoo env, each on some of its agents.

    Args:
        env: A PettingZoo env, or a function that makes one.
        members: Each key is an agent's name, or a pattern such as `"agent_*"`. A member that
            learns is an algorithm, such as `tfl.PPO`, or a `functools.partial` of one. A fixed one
            is `"random"`, an agent, an export or its path, or a function from an observation to
            an action.
        seed: Determines the whole run. By default one is drawn, and kept as `seed`.
        **settings: For every member that learns, unless its `partial` has another value.
    """

    best: Best | None = None
    """The best evaluation so far, which `tfl.callbacks.Evaluate` keeps."""
    stop_training = False
    unscored_step: int | None = None

    def __init__(
        self, env: Any, members: Mapping[Any, Any], *, seed: int | None = None, **settings: Any
    ) -> None:
        if not (isinstance(members, Mapping) and members):
            raise SettingsError("members must be a dict, such as {'agent_*': tfl.PPO}.")
        seed, built = read_seed(seed), []
        learns = any(map(_is_algorithm, members.values()))
        shaping = {k: x for k, x in settings.items() if k in ENV_SETTINGS}
        if not learns and (unused := settings.keys() - shaping.keys()):
            raise SettingsError(f"No member learns, so {min(unused)} would have no effect.")
        shared = AgentSettings.read("Team", shaping)
        self._maker = functools.partial(
            EnvMaker, kwargs=shared.env_kwargs, recipe=shared.env_recipe()
        )
        with contextlib.closing(self._maker(env)) as maker:
            if maker.survey is None:
                raise EnvError(f"A Team needs a PettingZoo env, which {maker.title} is not.")
            groups = _groups(list(map(str, members)), maker.survey.agents)
            for index, ((pattern, given), agents) in enumerate(
                zip(members.items(), groups, strict=True)
            ):
                if _is_algorithm(given):
                    own = getattr(given, "keywords", {})
                    if clash := own.keys() & ENV_SETTINGS:
                        raise SettingsError(
                            f"All members play one env, so give {min(clash)} to the Team."
                        )
                    defaults = {"seed": derive_seed(seed, "member", index), **settings}
                    policy = given(SomeAgents(env, agents), **defaults | own)
                else:
                    sides_of(policy := opened(given), maker, agents)  # Fails now if it cannot play.
                built.append(Member(str(pattern), agents, policy, _is_algorithm(given)))
        self._begin(env, built, seed, saving.RunRecord(False, set()))

    def _begin(self, env: Any, members: list[Member], seed: int, record: saving.RunRecord) -> None:
        self._env, self._members, self.seed, self._record = env, members, seed, record
        self._learners: dict[str, Agent] = {}
        for member in (x for x in members if x.learns):
            others = {x.agents: x.policy for x in members if x is not member}
            member.policy._teammates = others.copy
            name = re.sub(r"[^\w-]+", "_", member.pattern, flags=re.A).strip("_-") or "all"
            taken = name.lower() in map(str.lower, self._learners)
            self._learners[f"{name}.{len(self._learners)}" if taken else name] = member.policy
        self._shaping = self._env_settings()
        self_play = len(self._learners) == len(members) and self._competitive
        against_random = RandomGames(self.evaluator, lambda: self.stop_training)
        self._trainer = TeamTrainer(
            lambda: {name: x._trainer for name, x in self._learners.items()},  # type: ignore[misc]
            lambda: {x.agents: x.policy for x in members if not x.learns},
            seed,
            against_random if self_play else None,
        )

    def _env_settings(self) -> list[Any]:
        configs = (agent.get_config() for agent in self._learners.values())
        return [[config[name] for name in ENV_SETTINGS] for config in configs]

    @property
    def _competitive(self) -> bool:
        return any(x._envs.task.competitive for x in self._learners.values())

    @property
    def _envs(self) -> TrainingEnvs:
        for agent in self._learners.values():
            return agent._envs
        raise UsageError("No member of this team learns, so it can only be evaluated.")

    def __getitem__(self, name: Any) -> Any:
        """The member under a key of `members`, or the one that plays an agent."""
        found = [x for x in self._members if x.pattern == str(name)]
        for member in found or [x for x in self._members if str(name) in x.agents]:
            return member.policy
        raise KeyError(f"The members are {[x.pattern for x in self._members]}, not {name!r}.")

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool | None = None,
        *,
        agent_id: Any,
    ) -> Any:
        """One action, from the agent or export that plays `agent_id`."""
        if not isinstance(policy := self[agent_id], Playable):
            raise UsageError(f"{agent_id} is played by {policy!r:.60}, not an agent or an export.")
        task = policy._own_task()
        whose = agent_id if task and task.agent else None
        return policy.act(observation, action_mask, deterministic, agent_id=whose)

    def fit(
        self,
        steps: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
    ) -> History:
        """As `Agent.fit`. A step is an action of any member that learns."""
        steps, envs = whole_number("steps", steps, minimum=0), self._envs
        refuse_rate_setters(callbacks, "Give each member of a Team a schedule as its learning_rate")
        learners = list(self._learners.values())
        sources = {x.id or id(x.maker.given) for x in [envs, *(x._envs for x in learners)]}
        moved = len(sources) > 1
        changed = any(x._envs.changes.done for x in learners)
        if learners[1:] and (moved or changed or self._env_settings() != self._shaping):
            raise UsageError(
                "A member's env was changed through configure or envs, but the members play in one "
                "env. Save the team, and give tfl.load the new env or env_kwargs."
            )
        with contextlib.ExitStack() as stack:
            for agent in learners:
                stack.enter_context(agent._fitting())
            return Fit(
                self, lambda: self._trainer, steps, callbacks, verbose, steps_per_epoch
            ).run()

    def sides_in(
        self, maker: EnvMaker, agents: Sequence[str], deterministic: bool | None = None
    ) -> dict[str, Side]:
        """How its members play `agents`, for evaluation."""
        sides: dict[str, Side] = {}
        for member in self._members:
            if own := [agent for agent in agents if agent in member.agents]:
                sides |= sides_of(member.policy, maker, own, deterministic)
        if missing := [agent for agent in agents if agent not in sides]:
            raise UsageError(f"No member of this team plays {missing[0]}.")
        return sides

    def evaluator(
        self, env: Any = None, opponent: Any = None, options: Mapping[str, Any] | None = None
    ) -> GameEvaluator:
        """Envs of its own, in which `run` scores the team as often as you like."""
        if self._learners:
            maker = self._envs.for_evaluation(env, {}, options=options)
        else:
            maker = self._maker(self._env if env is None else env)
            maker.recipe = maker.recipe.overridden(options)
        if maker.survey is None:
            maker.close()
            raise EnvError(f"A Team needs a PettingZoo env, which {maker.title} is not.")
        scored = [x for x in self._members if x.learns] or self._members
        others = {x.agents: x.policy for x in self._members if x.learns != scored[0].learns}
        lineup = Lineup(self, [x.agents for x in scored], self._competitive, others)
        return GameEvaluator(maker, lineup, opened(opponent))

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
        """As `Agent.evaluate`, for the members that learn, or for all if none does.

        An `opponent` replaces the fixed members. Without any, each member meets it in turn.
        """
        with self.evaluator(env, opponent, options) as evaluator:
            return evaluator.run(episodes, seed, max_steps, deterministic)

    def save(self, path: str | os.PathLike[str], replay: bool = True) -> Path:
        """Write the training state to one file, for `tfl.load`. Fixed policies are left out."""
        path, envs, best = saving.file_path(path), self._envs, self.best
        members, state = [], prefixed("running", self._trainer.state())
        for index, member in enumerate(self._members):
            stored: Any = RANDOM if is_random(member.policy) else None
            if member.learns:
                manifest, own = saving.checkpoint(member.policy, replay)
                stored, state = manifest.model_dump(), state | prefixed(f"members/{index}", own)
            members.append({"pattern": member.pattern, "agents": member.agents, "policy": stored})
        manifest = Manifest(
            agent=TEAM,
            versions=saving.versions(),
            seed=self.seed,
            steps=self.steps,
            env_id=None,
            env_name=envs.name,
            task={"members": members},
            settings={},
            requested=min(self._trainer.requested, self.steps),
            preset_steps=None,
            draws=0,
            diverged=False,
            replay=replay,
            best=saving.best_score(best),
            lineage=self._record.lineage.at(self.steps),
            unscored_step=self.unscored_step,
        )
        weights = zip(self.named_weights(), best.weights if best else (), strict=False)
        archive.write_checkpoint(path, manifest, state | prefixed("best", dict(weights)))
        return path

    def export(
        self,
        base_path: str | os.PathLike[str],
        format: Literal["savedmodel", "onnx", "litert"] = "savedmodel",
        keep: int | None = None,
    ) -> dict[str, Path]:
        """`Agent.export` of each member that learns, in a folder of its own under `base_path`.

        `"agent_*"` gets the folder `agent`. It returns each one's path, by its key in `members`.
        """
        self._envs  # noqa: B018 - fails if none learns
        patterns = [x.pattern for x in self._members if x.learns]
        pairs = zip(patterns, self._learners.items(), strict=True)
        return {key: x.export(Path(base_path) / name, format, keep) for key, (name, x) in pairs}

    def close(self) -> None:
        """Close the envs that the team made. It can still act."""
        self._trainer.close()
        for agent in self._learners.values():
            agent.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Team of {', '.join(x.pattern for x in self._members)}, {self.steps:,} steps>"

    # What `fit` and the callbacks use, as they do of an agent.

    @property
    def steps(self) -> int:
        """The steps of the members that learn, summed."""
        return sum(agent.steps for agent in self._learners.values())

    timeline_step = steps

    @property
    def updates(self) -> int:
        return sum(agent.updates for agent in self._learners.values())

    @property
    def setting_changes(self) -> list[dict[str, Any]]:
        return []

    def describe(self) -> dict[str, Any]:
        return {"agent": "Team", "env": self._envs.title, "seed": self.seed}

    def get_config(self, redacted: bool = False) -> dict[str, Any]:
        pairs = self._learners.items()
        return {f"{k}/{name}": x for name, y in pairs for k, x in y.get_config(redacted).items()}

    def named_weights(self) -> dict[str, keras.Variable]:
        pairs = self._learners.items()
        return {f"{k}/{name}": x for name, y in pairs for k, x in y.named_weights().items()}

    def get_weights(self) -> list[np.ndarray]:
        return [np.array(weight) for weight in self.named_weights().values()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        saving.require_shapes(self.named_weights(), weights)
        left = iter(weights)
        for agent in self._learners.values():
            agent.set_weights([next(left) for _ in agent.named_weights()])

    @contextlib.contextmanager
    def using_best(self) -> Iterator[None]:
        """Temporarily use the weights of `best`, if there is one."""
        with contextlib.ExitStack() as stack:
            for agent in self._learners.values():
                stack.enter_context(agent.using_best())  # For the way that it puts all back.
            if self.best is not None:
                self.set_weights(self.best.weights)
            yield

    def use_averages(self) -> bool:
        return any([agent.use_averages() for agent in self._learners.values()])  # noqa: C419

    def recorder(self, env: Any = None) -> Any:
        raise UsageError("A Team cannot be drawn as a whole. Use a member's recorder.")

    def _is_stochastic(self) -> bool:
        return all(agent._is_stochastic() for agent in self._learners.values())
