"""Which env hindsight asks about other goals."""

import contextlib
import json
from typing import Any

from tfagents_lite.agent.envs import AgentEnvs
from tfagents_lite.checkpoints.plain import from_json, to_json
from tfagents_lite.envs.changes import Change, copied
from tfagents_lite.envs.goals import Codec, Goals
from tfagents_lite.envs.making import Stepper
from tfagents_lite.envs.relabelling import require_unchanged_goals
from tfagents_lite.envs.stand_in import StandIns
from tfagents_lite.errors import UsageError

_JSON = Codec(lambda value: json.dumps(to_json(value)), lambda text: from_json(json.loads(text)))


class _GoalEnv:
    """A stand-in for the first training env, or for a spare if those are in other processes."""

    def __init__(self, envs: AgentEnvs) -> None:
        self._envs, settings = envs, envs.settings
        self._remote = bool(settings.subprocess or settings.workers)
        self._stand_ins = StandIns(share=self._remote)
        self._source = self._spare = None
        self._applied: dict[int, Change] = {}

    def __call__(self) -> Any:
        maker = self._envs.maker
        if maker.tensor_env is not None:
            return maker.tensor_env  # It is pure.
        if not self._remote:
            played = self._envs.local_envs
            return self._stand_ins.of(played[0] if played else maker.local_env())
        if (source := maker.local_env()) is not self._source:
            self._source, self._spare, self._applied = source, self._stand_ins.of(source), {}
        for kind, name, values in (x for x in maker.changes if id(x) not in self._applied):
            with contextlib.suppress(Exception):  # A call may need an episode, which this lacks.
                Stepper(self._spare, False).access((kind, name, copied(values[0])))
        self._applied = {id(change): change for change in maker.changes}
        return self._spare


def goals_of(envs: AgentEnvs) -> Goals:
    if not envs.at_hand and envs.id is None:
        raise UsageError("hindsight needs the agent to have an env, for its compute_reward.")
    goals = Goals(envs.task, envs.maker.title, _GoalEnv(envs), _JSON)
    require_unchanged_goals(goals)
    return goals
