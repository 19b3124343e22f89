"""The envs that an agent trains in: what it was given, what that implies, and their lifetime."""

import contextlib
import copy
import dataclasses
import json
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self, cast

from gymnasium import Space

from tfagents_lite.checkpoints.plain import from_json, to_json
from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.copying import require_separate
from tfagents_lite.envs.environment import Environment
from tfagents_lite.envs.games.play import Side
from tfagents_lite.envs.games.survey import Survey
from tfagents_lite.envs.goals import Codec, Goals, StandIns
from tfagents_lite.envs.identity import Identity
from tfagents_lite.envs.jax_envs import JaxEnvironment
from tfagents_lite.envs.maker import EnvMaker, is_same_task, refuse_normalizers
from tfagents_lite.envs.pools import EnvChange, EnvPool, SerialPool, access_attribute, copied
from tfagents_lite.envs.relabelling import require_unchanged_goals
from tfagents_lite.envs.secrets import fill_in
from tfagents_lite.envs.wrappers import ENV_SETTINGS, select_keys
from tfagents_lite.errors import SettingsError, SpaceError, UsageError
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.running.evaluation import require_same_task
from tfagents_lite.running.games.match import Match
from tfagents_lite.settings import AgentSettings, GradientSettings
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.schema import Schema
from tfagents_lite.spaces.task import Group, Task

# A change to one of these makes another task.
_TASK_SETTINGS = set(ENV_SETTINGS)
# A change to one of these needs new envs.
_REOPENING_SETTINGS = {*_TASK_SETTINGS, "num_envs", "subprocess", "workers", "exact_resume", "seed"}
_ONLY_FOR_GAMES = ("competitive", "central_critic", "averaging")
_NOT_FOR_GAMES = ("subprocess", "workers", "hindsight", "cost_limit")
_NORMALIZERS = ("NormalizeObservation", "NormalizeReward")
_JSON = Codec(lambda value: json.dumps(to_json(value)), lambda text: from_json(json.loads(text)))


@dataclasses.dataclass
class EnvChanges:
    """The calls and assignments that the user has made through `agent.envs`."""

    done: list[EnvChange] = dataclasses.field(default_factory=list)
    """In order. Pools that restart their envs share this list, so it changes in place."""
    lost: set[str] = dataclasses.field(default_factory=set)
    """The names of calls and values that earlier envs got and these have not."""
    revision: int = 0

    def add(self, kind: str, name: str, values: Sequence[Any]) -> None:
        if kind == "set":  # An earlier value matters only if a call may have read it.
            for index in reversed(range(len(self.done))):
                if self.done[index][0] == "call":
                    break
                if self.done[index][1] == name:
                    del self.done[index]
        self.done.append((kind, name, copied(values)))
        self.revision += 1

    def forget(self, name: str) -> None:
        if name not in self.lost and all(name != change[1] for change in self.done):
            return
        self.done[:] = [change for change in self.done if change[1] != name]
        self.lost.discard(name)
        self.revision += 1

    @property
    def values(self) -> dict[str, Sequence[Any]]:
        """The last values of each attribute that was set."""
        return {name: values for kind, name, values in self.done if kind == "set"}

    @property
    def missing(self) -> set[str]:
        return self.lost - {name for _, name, _ in self.done}

    def for_new_envs(self, overridden: Collection[str] = ()) -> Self:
        """Values are set again, unless `overridden`. A call may have effects, so it is lost."""
        kept: list[EnvChange] = [
            ("set", k, x) for k, x in self.values.items() if k not in overridden
        ]
        calls = {name for kind, name, _ in self.done if kind == "call"}
        return type(self)(kept, (self.missing | calls) - {*overridden}, self.revision)

    def require_all(self, cause: str, way_out: str) -> None:
        if names := sorted(self.missing):
            raise UsageError(
                f"agent.envs had called or set {', '.join(names)}, and {cause}. {way_out}, or "
                f"use agent.envs.forget({names[0]!r}) if the envs do not need it."
            )


class SomeAgents(NamedTuple):
    """The `env` of a `Team`'s member."""

    env: Any
    agents: tuple[str, ...]


class StoredEnv(NamedTuple):
    """The `env` of an agent that is built again: what is known of the one that it trained on."""

    given: Any
    """The env to go on in, if the user has passed one."""
    task: Task
    env_id: str | None
    env_name: str | None
    env_title: str | None
    identity: Identity | None
    changes: EnvChanges
    changed: Set[str]
    """The settings that have another value now."""
    exact_resume_given: bool
    may_normalize: bool
    """Whether the agent may have been trained under a normalising wrapper, and must still open."""

    def is_other(self, maker: EnvMaker) -> bool:
        """Whether `maker` makes another env than the one that the agent was trained on."""
        if self.env_name is None:
            return False
        if self.env_id and maker.id:
            return _original_id(self.env_id) != _original_id(maker.id)
        retitled = _original_id(self.env_title or self.env_name) != _original_id(maker.title)
        if (old := self.identity) is not None:
            new = maker.identity
            comparable = (old.classes and new.classes) or (old.spec_id and new.spec_id)
            return old.differs(new, not self.changed & _TASK_SETTINGS) or (
                retitled and not comparable
            )
        # An env that was never made in this process may be known only by its name.
        if self.env_name == maker.name:
            return retitled and self.env_title is not None
        return retitled or not (self.env_id or maker.id)


def _exact_resume(settings: AgentSettings) -> bool | None:
    return settings.exact_resume if isinstance(settings, GradientSettings) else False


def _original_id(name: str) -> str:
    """A twin counts as the same task as the Gymnasium env that it copies."""
    return name.removeprefix("tf/")


def _observed(schema: Schema, task: Task) -> Schema:
    """The schema without any columns that `observation_keys` has left out."""
    if task.frame_stack > 1:
        raise SettingsError("frame_stack does not work with a table's rows. Use memory instead.")
    if any(x.name == MASK for x in schema.observation):
        raise SettingsError(f"A column cannot be called {MASK}, which names the legal actions.")
    kept = {field.path[0] for field in task.inputs}
    columns = tuple(x for x in schema.observation if x.name in kept)
    return dataclasses.replace(schema, observation=columns)


class TrainingEnvs:
    """Makes envs when they are first needed, so that a loaded agent needs none to act.

    `settings` are those given, with the defaults that depend on the env filled in.
    """

    def __init__(
        self,
        env: Any,
        spaces: tuple[Space | None, Space | None],
        masked: bool,
        settings: AgentSettings,
        seed: int,
    ) -> None:
        stored, env = (env, env.given) if isinstance(env, StoredEnv) else (None, env)
        env, agents = env if isinstance(env, SomeAgents) else (env, ())
        self._seed, schema = seed, None
        if isinstance(env, Dataset):
            if stored is not None:
                raise SettingsError(
                    "Only a new agent takes a dataset in place of an env. Give it to fit_offline."
                )
            if masked or any(space is not None for space in spaces):
                raise SettingsError("A dataset has its own spaces and masks, so give no others.")
            logged, env = env.task(), None
            spaces, masked = (logged.env_space, logged.actions.space), logged.masked
            schema = logged.schema
        made = env is None or isinstance(env, EnvMaker)
        self._maker: EnvMaker | None = (
            env if made else EnvMaker(env, settings.env_kwargs, settings.env_recipe())
        )
        self._stepped: Envs | None = None
        self.match: Match | None = None
        """The games of a PettingZoo env. Like `stepped`, they outlive the programs."""
        self._goals: Goals | None = None
        self.id, self.name = (stored.env_id, stored.env_name) if stored else (None, None)
        self.title = stored and (stored.env_title or stored.env_name)
        self._identity = stored and stored.identity
        self._may_normalize = stored is not None and stored.may_normalize
        self.is_other = not made and stored is not None and stored.is_other(self.maker)
        """Whether the agent was trained on another env until now."""
        self.changes = EnvChanges() if stored is None or self.is_other else stored.changes
        if self.is_other and not (stored and stored.exact_resume_given) and _exact_resume(settings):
            settings = settings.model_copy(update={"exact_resume": None})
        self.settings: AgentSettings = settings
        if self._maker is not None:
            if masked or any(space is not None for space in spaces):
                raise SettingsError("Give an env, or observation_space and action_space; not both.")
            self.id, self.name, self.title = self._maker.id, self._maker.name, self._maker.title
            self._maker.changes = self.changes.done
        if not self._may_normalize:
            self._refuse_normalizers_or_close()
        if stored is not None:
            self.task = stored.task
            if self._maker is not None:
                self.task = require_same_task(stored.task, self._maker)
                self.task.column_names = stored.task.column_names
                self.task.schema = stored.task.schema
                self._require_size(self._maker.fixed_size)
                if bool(self._maker.survey) != bool(stored.task.group):
                    raise SpaceError(
                        "An agent cannot move between envs of one agent and of several. "
                        "Give its weights to a new one, with set_weights."
                    )
        elif self._maker is not None:
            survey = self._maker.survey
            group = None if survey is None else self._group(survey, agents)
            single = self._maker.fixed_size == 1 and not hasattr(env, "num_envs")
            usual = self.settings.num_envs
            if single and usual > 1 and "num_envs" not in settings.model_fields_set:
                warnings.warn(
                    "This is one env object, so the agent trains on one env, not "
                    f"{usual}. For more, give an id or a function that makes one. "
                    "num_envs=1 silences this.",
                    stacklevel=3,
                )
            self._adapt(self._maker.fixed_size, self._maker.atari)
            self.task = self._maker.task(self.settings.frame_stack, group=group)
        elif spaces[0] is not None and spaces[1] is not None:
            self._adapt(1, False)
            if settings.wrappers or settings.reset_options:
                raise SettingsError("wrappers and reset_options need an env.")
            observations = select_keys(spaces[0], settings.observation_keys, MASK)
            self.task = Task(observations, spaces[1], masked, self.settings.frame_stack)
            self.task.schema = schema and _observed(schema, self.task)
        else:
            raise SettingsError(
                "An agent needs an env, or both observation_space and action_space."
            )
        if stored is None and self.settings.unit_free:
            self.task = self.task.unrounded()
        self._check_processes()
        self._check_game_settings()
        if isinstance(self.tensor_env, JaxEnvironment):
            self.tensor_env.check()

    def _group(self, survey: Survey, agents: tuple[str, ...]) -> Group:
        """Find out what kind of game it is, and fill in the defaults for that."""
        settings, agents = self.settings, agents or survey.agents
        if not isinstance(settings, GradientSettings):
            raise SettingsError(
                "An agent that searches over whole policies cannot play a PettingZoo env. Use PPO."
            )
        discrete = Actions(survey.spaces_of(agents)[1]).discrete
        competitive = survey.competitive if settings.competitive is None else settings.competitive
        given = settings.model_fields_set
        settings = settings.model_copy(update={"competitive": competitive})
        usual = settings.game_defaults(len(agents), len(survey.agents) - len(agents), discrete)
        defaults = {k: x for k, x in usual.items() if k not in given}
        self.settings = settings.model_construct(given, **dict(settings) | defaults)
        central = getattr(settings, "central_critic", False)
        return Group(agents, competitive, survey.state_size if central else 0)

    def _check_game_settings(self) -> None:
        unfit = _NOT_FOR_GAMES if self.task.group else _ONLY_FOR_GAMES
        values = {name: getattr(self.settings, name, None) for name in unfit}
        # A limit of 0.0 is a limit, unlike 0 workers.
        for name in (name for name, x in values.items() if x or isinstance(x, float)):
            problem = "does not work with" if self.task.group else "needs"
            raise SettingsError(f"{name} {problem} a PettingZoo env.")

    def _refuse_normalizers_or_close(self) -> None:
        if self._maker is not None and self._maker.normalizers:
            self._maker.close()
        self.refuse_normalizers()

    def refuse_normalizers(self, among: Sequence[str] = _NORMALIZERS) -> None:
        listed = [wrapper["wrapper"] for wrapper in self.settings.wrappers]
        found = listed if self._maker is None else self._maker.normalizers
        refuse_normalizers([name for name in among if name in found], self.name)

    def _adapt(self, size: int | None, atari: bool) -> None:
        """Fill in the defaults that depend on the env."""
        settings = self.settings
        defaults: dict[str, Any] = {"frame_stack": 4, "clip_rewards": True} if atari else {}
        if size is None and settings.workers:
            defaults["num_envs"] = -(-settings.num_envs // settings.workers) * settings.workers
        elif size is not None:
            defaults |= settings.defaults_for(size)
        unset = type(settings).model_fields.keys() - settings.model_fields_set
        self.settings = settings.model_copy(
            update={k: v for k, v in defaults.items() if k in unset}
        )
        self._require_size(size)

    def _require_size(self, size: int | None) -> None:
        if size is not None and self.settings.num_envs != size:
            raise SettingsError(
                f"num_envs is {self.settings.num_envs}, but there can only be {size} here. "
                "To run more, give the env as an id or as a function that makes one."
            )

    def _check_processes(self) -> None:
        settings = self.settings
        if settings.subprocess and settings.workers:
            raise SettingsError("Choose subprocess=True or workers, not both.")
        can_copy = self.id is not None if self._maker is None else self._maker.factory is not None
        remote = settings.subprocess or settings.workers
        if remote and not can_copy and (self._maker or not self.name):
            raise SettingsError(
                "subprocess and workers need a Gymnasium id, or a function that makes one "
                "Gymnasium env. A TensorFlow env is faster inside the loop."
            )

    def require_even_shares(self, take_turns: bool, resumed: bool) -> None:
        """Check that the workers can share the envs."""
        size, workers = self.settings.num_envs, self.settings.workers
        if take_turns:
            # A resumed replay keeps its `num_envs`, and any number of workers can fill it in turns.
            if workers and size % workers and not resumed:
                raise SettingsError(
                    f"num_envs is {size}, which {workers} workers cannot share equally."
                )
        elif workers > size:
            raise SettingsError(f"num_envs is {size}, which is too few for {workers} workers.")

    @property
    def maker(self) -> EnvMaker:
        if self._maker is None:
            if self.id is None:
                how = "tfl.load(path, env=...)" if self.name else "an env in its constructor"
                other = "" if self.name else " To learn from a dataset, use fit_offline or imitate."
                raise UsageError(f"This agent has no env to step. It needs {how}.{other}")
            maker = EnvMaker(self.id, self.settings.env_kwargs, self.settings.env_recipe())
            require_same_task(self.task, maker)
            maker.changes, self._maker = self.changes.done, maker
        return self._maker

    @property
    def identity(self) -> Identity | None:
        return self._identity if self._maker is None else self._maker.identity

    @property
    def is_given(self) -> bool:
        """Whether an env was given, rather than only named by a checkpoint."""
        return self._maker is not None

    @property
    def any_thread(self) -> bool:
        choice = self.settings.env_thread
        return bool(choice == "any" or (choice == "auto" and self.maker.thread_free))

    @property
    def stepped(self) -> Envs:
        """The Gymnasium envs that training steps. They outlive the programs that step them."""
        if self._stepped is None:
            settings, exact = self.settings, _exact_resume(self.settings)
            self._stepped = Envs(
                self.maker.pool(settings.num_envs, settings.subprocess),
                self.task,
                seed=self._seed,
                record=exact is not False,  # Also by default, so that `load` can still turn it on.
                may_replay=exact or self.maker.is_simulator,
            )
        return self._stepped

    def new_match(self, sides: Mapping[str, Side], games: int, seed: int) -> Match:
        maker, settings = self.maker, self.settings
        pool = cast(SerialPool, maker.pool(games))
        replaying = _exact_resume(settings), maker.is_simulator
        return Match(pool, sides, seed, settings.reset_options, *replaying)

    @property
    def _pool(self) -> EnvPool | None:
        holder = self._stepped or self.match
        return None if holder is None else holder.pool

    @property
    def local_envs(self) -> list[Any]:
        """The single envs that training steps in this process, once it has begun."""
        return self._pool.envs if isinstance(self._pool, SerialPool) else []

    def goals(self) -> Goals:
        """The env's `compute_reward`, for hindsight."""
        if self._goals is None:
            if not self.is_given and self.id is None:
                raise UsageError(
                    "hindsight needs the agent to have an env, for its compute_reward."
                )
            goals = Goals(self.task, self.maker.title, _GoalEnv(self), _JSON)
            require_unchanged_goals(goals)
            self._goals = goals
        return self._goals

    def rebuilt(
        self,
        env: Any,
        settings: AgentSettings,
        seed: int,
        changed: Set[str],
        overridden: Set[str],
        exact_resume_given: bool,
    ) -> "TrainingEnvs":
        """The envs under other settings. These are left as they are, and shared where they fit.

        `overridden` names the `env_kwargs` with new values, which win over `set_attr`'s.
        """
        if env is None and not changed & _REOPENING_SETTINGS:
            same = copy.copy(self)
            same.settings, same.is_other = settings, False
            return same
        if env is None and self._maker is not None:
            env = self._maker.given if changed & _TASK_SETTINGS else self._maker
        mine, changes = self._maker, self.changes
        same_objects = mine is not None and env is mine.given and not mine.copyable
        if not same_objects and (env is not mine or changed & _TASK_SETTINGS):
            changes = changes.for_new_envs(overridden)
        known = self.task, self.id, self.name, self.title, self.identity
        stored = StoredEnv(env, *known, changes, changed, exact_resume_given, self._may_normalize)
        return TrainingEnvs(stored, (None, None), False, settings, seed)

    def anew(self, settings: AgentSettings, seed: int) -> "TrainingEnvs":
        """The envs that a new agent would get from the same arguments."""
        task, env = self.task, self.id if self._maker is None else self._maker.given
        if env is None and task.group:
            raise UsageError("This agent has no env. It needs tfl.load(path, env=...) to restart.")
        if env is None:
            envs = TrainingEnvs(
                None, (task.env_space, task.actions.space), task.masked, settings, seed
            )
        else:
            env = SomeAgents(env, task.group.agents) if task.group else env
            envs = TrainingEnvs(env, (None, None), False, settings, seed)
        envs.task.schema = task.schema and _observed(task.schema, envs.task)
        return envs

    @property
    def tensor_env(self) -> Environment | None:
        """The env or the game as tensor code, if that is what has been made."""
        return None if self._maker is None else self._maker.tensor_env or self._maker.tensor_game

    def note_access(self, kind: str, name: str, values: Sequence[Any]) -> None:
        """Record what `agent.envs` has done, unless it only read."""
        if kind == "set" or (kind == "call" and not self.maker.only_reads(name)):
            self.changes.add(kind, name, values)

    def require_trainable(self) -> None:
        """Refuse to train in envs that are not as the agent needs them."""
        self.maker.refuse_normalizers()
        self.changes.require_all("the new envs lack that", "Do it again before fit")
        if self.maker.tensor_env is not None and self.changes.done:
            self.maker.pool(1)  # Raises, since a TensorFlow env takes no values.

    def close_unshared(self, other: Self) -> None:
        """Close what `other` does not share."""
        if self._pool is not None and self._pool is not other._pool:
            self._pool.close()
        if self._maker is not None and self._maker is not other._maker:
            self._maker.close()

    def for_evaluation(self, env: Any, extra: Mapping[str, Any], **shaping: Any) -> EnvMaker:
        """`env`, or else a new copy of the agent's own; never one that training steps.

        The env that was trained on gets training's arguments, and what `agent.envs` has set.
        """
        mine = None if self._maker is None else self._maker.given
        kwargs, recipe = self.settings.env_kwargs, self.settings.env_recipe()
        trained_on = env is None or env is mine or is_same_task(env, self.name)
        changes = self.changes.for_new_envs() if trained_on else EnvChanges()
        changes.require_all(
            "new copies of the env would lack that",
            "Pass the env to play in as an object, or as another function that makes it",
        )
        if env is None:
            rendered = (
                self.id and "render_mode" in extra
            )  # A twin cannot render, but its original can.
            env = self.id.removeprefix("tf/") if self.id and rendered else self.id or mine
            if env is None:
                raise UsageError("This agent has no env of its own, so pass env.")
        elif not trained_on:
            kwargs, recipe = {}, dataclasses.replace(recipe, reset_options=None)
        if env is mine and self._maker is not None and not self._maker.copyable:
            # Playing in the user's own object would change the training.
            env = self._maker.copy
        given = extra.keys() - {"render_mode"}
        maker = EnvMaker(
            env,
            fill_in(kwargs, extra) if given else {**kwargs, **extra},
            recipe.overridden(**shaping),
        )
        if self._maker is not None:
            require_separate([*self._maker.layers, *self.local_envs], maker.layers)
        maker.changes = [change for change in changes.done if change[1] not in extra]
        if maker.normalizers and not self._may_normalize:
            maker.close()
            maker.refuse_normalizers()
        return maker

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._stepped = self.match = None
        if self._maker is not None:
            self._maker.close()


class LiveEnvs:
    """The training envs, wherever they run, with the methods of a Gymnasium `VectorEnv`.

    Values that are set here are set again in new envs: after `load` or `configure`, and for
    evaluation. A call is not repeated there, so `fit` is refused until you have made it again.
    """

    def __init__(self, access: Callable[[str, str, Sequence[Any]], list[Any]], size: int) -> None:
        self._access, self.num_envs = access, size

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, and return the results. Other attributes are just read.

        `render`, `action_masks` and methods named `get_*`, `is_*` or `has_*` count as reading.
        """
        return tuple(self._access("call", name, [(args, kwargs)]))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's value of an attribute, from whichever wrapper has it."""
        return tuple(self._access("get", name, [None]))

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute to one value, or to those of a list or a tuple with one per env."""
        if isinstance(values, list | tuple) and len(values) != self.num_envs:
            raise SettingsError(
                f"set_attr takes a list or a tuple as one value per env, so it needs "
                f"{self.num_envs}, not {len(values)}. To give each env the same list, use "
                f"[value] * {self.num_envs}."
            )
        self._access("set", name, values if isinstance(values, list | tuple) else [values])

    def forget(self, name: str) -> None:
        """Declare that new envs do not need what `call` or `set_attr` did under this name."""
        self._access("forget", name, [])


class _GoalEnv:
    """A stand-in for the first training env, or for a spare if those are in other processes."""

    def __init__(self, envs: TrainingEnvs) -> None:
        self._envs, settings = envs, envs.settings
        self._remote = bool(settings.subprocess or settings.workers)
        self._stand_ins = StandIns(share=self._remote)
        self._source = self._spare = None
        self._applied: dict[int, EnvChange] = {}

    def __call__(self) -> Any:
        maker = self._envs.maker
        if maker.tensor_env is not None:
            return maker.tensor_env  # It has no state, so it needs no copy.
        if not self._remote:
            played = self._envs.local_envs
            return self._stand_ins.of(played[0] if played else maker.local_env())
        if (source := maker.local_env()) is not self._source:
            self._source, self._spare, self._applied = source, self._stand_ins.of(source), {}
        for kind, name, values in (x for x in maker.changes if id(x) not in self._applied):
            with contextlib.suppress(Exception):  # A call may need an episode, which this lacks.
                access_attribute(self._spare, kind, name, copied(values[0]))
        self._applied = {id(change): change for change in maker.changes}
        return self._spare
