"""What agents and exports share: acting, evaluating and recording, with or without memory."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tfagents_lite.envs.games.play import PolicySide, Side
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.errors import DataError, SettingsError, SpaceError, UsageError
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.running.evaluation import (
    Acting,
    EnvEvaluator,
    Evaluation,
    Evaluator,
    require_same_task,
)
from tfagents_lite.running.games.scoring import GameEvaluator, Lineup, is_random
from tfagents_lite.running.recording import (
    EnvRecorder,
    GameRecorder,
    Recorder,
    RecordOptions,
    number_columns,
    record_dataset,
    renderable,
)
from tfagents_lite.spaces.task import Arrays, Group, Memory, Task, read_state

# From an observation, its mask, `deterministic`, `agent_id` and the state's field, to an action
# and any next state.
PlayerStep = Callable[[Any, Any, bool | None, Any, Arrays], tuple[Any, np.ndarray | None]]


def refuse_with_memory(memory: Memory | None, way: str = "player()") -> None:
    if memory is not None:
        raise UsageError(
            f"This policy has memory, so an action depends on the steps before it. Use {way}, "
            "whose act holds the state, and call its reset() at each episode's start."
        )


def read_log(dataset: Dataset, task: Task | None) -> Transitions:
    """A dataset's steps for a policy, which must know the table's categories if there are any."""
    if task and task.agent:
        raise DataError("A dataset does not say whose its steps are, which this policy must know.")
    if not (task and task.schema) and getattr(dataset, "schema", None):
        raise DataError(
            "This dataset has a table's columns and labels, which this policy does not know. "
            "Build the agent from the dataset, as in tfl.DQN(dataset)."
        )
    return Transitions(dataset, task)


class Choice(NamedTuple):
    """A sampled action, and the probability that it had. Log both, to judge other policies by."""

    action: Any
    probability: float


class Player:
    """Acts in one env, and holds the state of a policy with memory. `player()` makes one."""

    state: np.ndarray | None
    """None without memory. To go on with an episode elsewhere, give it to another player."""

    def __init__(self, memory: Memory | None, step: PlayerStep) -> None:
        self._memory, self._step = memory, step
        self.reset()

    def reset(self) -> None:
        """Forget everything, as a new episode needs."""
        self.state = self._memory.zeros(1)[0] if self._memory else None
        self._agent_id: Any = None

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool | None = None,
        *,
        reward: float | None = None,
        agent_id: Any = None,
    ) -> Any:
        """One action for the episode's next raw observation.

        If `memory_inputs` has `"reward"`, give the last step's at every step but the first.
        """
        if self._memory and self._agent_id not in (None, agent_id):
            raise UsageError(f"This player remembers {self._agent_id}. Make one for each agent.")
        if reward is None and self._memory and self._memory.takes_reward and not np.any(self.state):
            reward = 0.0
        state, paid = (None if x is None else [x] for x in (self.state, reward))
        field = read_state(self._memory, state, paid, 1)
        action, following = self._step(observation, action_mask, deterministic, agent_id, field)
        self.state, self._agent_id = None if following is None else following[0], agent_id
        return action


class Playable:
    """The base of agents and exports. A subclass writes the methods that start with `_`."""

    def _env_for(self, env: Any, extra: Mapping[str, Any], **shaping: Any) -> tuple[EnvMaker, Task]:
        """The env, made with `extra` kwargs, and the task as this policy sees it."""
        raise NotImplementedError

    def _own_task(self) -> Task | None:
        """None for a server, which does not tell its spaces."""
        return None

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> Arrays:
        raise NotImplementedError

    def _policy_memory(self) -> Memory | None:
        raise NotImplementedError

    def _act_from(
        self, observation: Any, mask: Any, deterministic: bool, given: Arrays
    ) -> tuple[Any, np.ndarray | None]:
        """`given` has any fields for the memory's state and for `agent_id`."""
        raise NotImplementedError

    def _is_stochastic(self) -> bool:
        raise NotImplementedError

    def _open_export(self, path: str | os.PathLike[str]) -> "Playable":
        raise NotImplementedError

    def _others(self) -> Mapping[tuple[str, ...], Any]:
        """In a team, the policies of the agents that this one does not play."""
        return {}

    def _is_deterministic(self, wanted: bool | None) -> bool:
        """By default a policy takes its best action, unless an opponent could exploit that."""
        task = self._own_task()
        mixes = task is not None and task.competitive and self._is_stochastic()
        return not mixes if wanted is None else wanted

    def _identified(self, agent_id: Any, rows: int = 1) -> Arrays:
        task = self._own_task()
        if task is None and agent_id is not None:
            raise UsageError("The served policy takes no agent_id.")
        return {} if task is None else task.identify(agent_id, rows)

    def _step(
        self, observation: Any, mask: Any, deterministic: bool | None, agent_id: Any, state: Arrays
    ) -> tuple[Any, np.ndarray | None]:
        given = state | self._identified(agent_id)
        return self._act_from(observation, mask, self._is_deterministic(deterministic), given)

    def _probability(self, task: Task, fields: Arrays, sent: np.ndarray) -> np.ndarray | None:
        """The chance that a sample is each row's action. None if that is not known."""
        raise NotImplementedError

    def _sample(self, observation: Any, mask: Any, given: Arrays) -> Choice:
        raise NotImplementedError

    def sample(self, observation: Any, action_mask: Any = None, *, agent_id: Any = None) -> Choice:
        """Draw a discrete action from a stochastic policy, and give its probability too.

        Unlike `act(deterministic=False)`, it adds no warm-up and no epsilon.
        """
        refuse_with_memory(self._policy_memory())
        return self._sample(observation, action_mask, self._identified(agent_id))

    def trained_rows(self) -> np.ndarray:
        """For tools such as `tfl.estimate_return`: sorted hashes of the rows it learnt from."""
        return np.zeros(0, np.uint32)

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool | None = None,
        *,
        agent_id: Any = None,
    ) -> Any:
        """One action for one raw observation. With memory, use `player` instead.

        A policy that was built from a table takes a row by column name, and gives a label.
        With `deterministic=False` an agent explores as training does, and an export samples.
        By default it is the best action, or in a `competitive` game a sample. A policy of several
        agents needs the `agent_id` of the one that is to act.
        """
        refuse_with_memory(self._policy_memory())
        return self._step(observation, action_mask, deterministic, agent_id, {})[0]

    def player(self) -> Player:
        """An object with `act` and `reset`, which holds the state of a policy with memory."""
        if memory := self._policy_memory():
            return Player(memory, self._step)

        def step(seen: Any, mask: Any, deterministic: Any, agent_id: Any, _: Arrays) -> Any:
            # A subclass's own `act` may know nothing of agents.
            whose = {} if agent_id is None else {"agent_id": agent_id}
            return self.act(seen, mask, self._is_deterministic(deterministic), **whose), None

        return Player(None, step)

    def _acting_in(self, task: Task) -> Acting:
        probability = functools.partial(self._probability, task)
        return Acting(functools.partial(self._actions, task), self._policy_memory(), probability)

    def acting_on(self, dataset: Dataset) -> tuple[Transitions, Acting]:
        """For tools such as `tfl.estimate_return`: the checked log, and how to act on its rows."""
        steps = read_log(dataset, self._own_task())
        return steps, self._acting_in(steps.task)

    def sides_in(
        self, maker: EnvMaker, agents: Sequence[str], deterministic: bool | None = None
    ) -> dict[str, Side]:
        """For tools such as `tfl.Team`: how it plays `agents` in a PettingZoo env."""
        assert maker.survey is not None
        own, alone = self._own_task(), Group(tuple(agents[:1]))
        maker.survey.spaces_of(agents)
        if own is None:
            task = maker.task(1, group=alone)
        elif own.agent is None:
            task = require_same_task(own, maker, alone)
        elif strangers := [agent for agent in agents if agent not in own.agent.names]:
            raise SpaceError(
                f"This policy plays {', '.join(own.agent.names):.200}, not {strangers[0]}."
            )
        else:
            task = require_same_task(own, maker)
        act, samples = (
            functools.partial(self._actions, task),
            not self._is_deterministic(deterministic),
        )
        return dict.fromkeys(agents, PolicySide(task, act, self._policy_memory(), samples))

    def _note_score(self, maker: EnvMaker, result: Evaluation) -> None:
        """Called with each evaluation of the policy as it acts by default."""

    def _in_subprocesses(self) -> bool:
        return False

    def _evaluator(self, maker: EnvMaker, task: Task, opponent: Any) -> Evaluator:
        note = functools.partial(self._note_score, maker)
        if maker.survey is None:
            if opponent is not None:
                maker.close()
                raise SettingsError(f"opponent needs a PettingZoo env, which {maker.title} is not.")
            return EnvEvaluator(maker, task, self._acting_in(task), self._in_subprocesses(), note)
        if isinstance(opponent, str | os.PathLike) and not is_random(opponent):
            opponent = self._open_export(opponent)
        agents = task.group.agents if task.group else maker.survey.agents
        lineup = Lineup(self, [agents], task.competitive, self._others())
        return GameEvaluator(maker, lineup, opponent, note if opponent is None else lambda _: None)

    def evaluator(
        self,
        env: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        opponent: Any = None,
        **shaping: Any,
    ) -> Evaluator:
        """Envs of its own, in which `run` scores this policy as often as you like.

        `env_kwargs` are added to training's, which hold if `env` is the env trained on.
        `options` for `reset`, and `wrappers`, take the place of training's.
        """
        return self._evaluator(*self._env_for(env, env_kwargs or {}, **shaping), opponent)

    def record(
        self,
        episodes: int,
        env: Any = None,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = True,
        epsilon: float = 0.0,
        env_kwargs: Mapping[str, Any] | None = None,
        info_keys: Sequence[str] = (),
        **shaping: Any,
    ) -> Dataset:
        """Play as `evaluate` does, and return the steps. Its training is not touched.

        In the share `epsilon` of the steps, it takes a random legal action instead. The dataset's
        `extras` get the numbers under `info_keys`, and any columns that an agent has added.
        Discrete actions come with their `probabilities`.
        """
        maker, task = self._env_for(env, env_kwargs or {}, **shaping)
        maker.refuse_games("record")
        columns = number_columns(info_keys)
        options = RecordOptions(episodes, seed, max_steps, epsilon, deterministic, columns)
        theirs = require_same_task(task, maker)
        return record_dataset(maker, theirs, self._acting_in(task), self._with_own_columns(options))

    def _with_own_columns(self, options: RecordOptions) -> RecordOptions:
        return options

    def recorder(
        self,
        env: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        mode: str = "rgb_array",
        **shaping: Any,
    ) -> Recorder:
        """One env with the `render_mode` of `mode`, whose `frames` show this policy playing."""

        def make(env: Any, more: dict[str, Any]) -> tuple[EnvMaker, Task]:
            return self._env_for(env, {**(env_kwargs or {}), **more}, **shaping)

        maker, task = renderable(make, env, mode)
        if maker.survey is not None:
            return GameRecorder(
                maker, cast(GameEvaluator, self._evaluator(maker, task, None)), mode
            )
        return EnvRecorder(maker, task, mode, self._acting_in(task))
