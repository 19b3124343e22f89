"""Training in a PettingZoo env, and the scores that it logs."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tfagents_lite.envs.environment import Environment, TensorPool
from tfagents_lite.envs.games.play import Side
from tfagents_lite.envs.playing import StoppedError
from tfagents_lite.envs.pools import EnvPool
from tfagents_lite.errors import UsageError
from tfagents_lite.experience.base import Experience
from tfagents_lite.learner import Learner
from tfagents_lite.ops import derive_seed
from tfagents_lite.policy import Actor
from tfagents_lite.running.evaluation import Evaluation, Evaluator
from tfagents_lite.running.games.averaging import Averaging
from tfagents_lite.running.games.compiled import CompiledGameLoop
from tfagents_lite.running.games.learning import LearningSide
from tfagents_lite.running.games.loop import GameLoop
from tfagents_lite.running.games.match import Match, return_tag
from tfagents_lite.running.games.rating import Earlier, Ladder
from tfagents_lite.running.games.scoring import RANDOM, GameEvaluator, sides_of
from tfagents_lite.running.steps import RolloutTrainer
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.settings import GradientSettings
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import StateDict, Stored, prefixed
from tfagents_lite.values import Totals

# For each game of self-play, this many are played against random. At most so many an epoch.
_SCORED_SHARE, _MOST_SCORED = 0.02, 200
# They are played from Python, which takes far longer than a game in compiled self-play.
_SHARE_IF_COMPILED, _FEWEST_IF_COMPILED = 0.004, 20


class RandomGames:
    """Self-play's mean return says nothing, so `train/return` comes from games against random."""

    NOTE = ". The return shown is that against random play."

    def __init__(self, evaluator: Callable[[], Evaluator], stop: Callable[[], bool]) -> None:
        self._make, self._stop = evaluator, stop
        self._evaluator: Evaluator | None = None
        self._due, self._fewest = 0.0, 2

    def count(self, totals: Totals, compiled: bool = False) -> Totals:
        """Note training's episodes, and return their totals without the mean return."""
        share, self._fewest = (
            (_SHARE_IF_COMPILED, _FEWEST_IF_COMPILED) if compiled else (_SCORED_SHARE, 2)
        )
        self._due += share * totals.get("train/length", (0, 0))[1]
        return {tag: x for tag, x in totals.items() if tag != "train/return"}

    def gauges(self, seed: int, step: int) -> dict[str, float]:
        games = min(2 * int(self._due / 2), _MOST_SCORED)
        # There may be no copy of the env to play in.
        with contextlib.suppress(UsageError, StoppedError):
            if games >= self._fewest:
                self._due, self._evaluator = 0.0, self._evaluator or self._make()
                seed = derive_seed(seed, "against random", step)
                result = self._evaluator.run(games, seed, stop=self._stop, report=lambda _: None)
                return {"train/return": result.mean_return}
        return {}

    def close(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator is not None:
            evaluator.close()


class GameTrainer(RolloutTrainer):
    """Trains one policy, on all the agents or beside the fixed policies that `others` gives."""

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Experience[GradientSettings],
        envs: TrainingEnvs,
        before_steps: Callable[[], int | None],
        others: Callable[[], Mapping[tuple[str, ...], Any]],
        against_random: RandomGames,
    ) -> None:
        super().__init__(learner, actor, experience, envs, before_steps)
        self.envs, self._others = envs, others
        self._against_random, self._ladder = against_random, Ladder()
        averages = experience.settings.averaging is not None
        self._averaging = Averaging(learner, actor.policy) if averages else None
        self._loop: GameLoop | CompiledGameLoop | None = None

    @property
    def _self_play(self) -> bool:
        return self.envs.task.competitive and not self._others()

    @property
    def return_tags(self) -> list[str]:
        survey = self.envs.maker.survey
        return list(map(return_tag, survey.agents if survey else ()))

    @property
    def tags(self) -> list[str]:
        return super().tags + self.return_tags

    @property
    def _tensor_env(self) -> Environment | None:
        """The game as tensor code, if there is that and no part of training needs Python."""
        task, maker = self.envs.task, self.envs.maker
        alone = maker.survey is not None and task.group and task.group.agents == maker.survey.agents
        plain = task.frame_stack == 1 and not self._experience.info_columns
        return maker.tensor_game if alone and plain else None

    def describe(self) -> tuple[str, str]:
        what, how = super().describe()
        return what, how + RandomGames.NOTE * self._self_play

    def side(self, games: int) -> LearningSide:
        return LearningSide(self.learner, self._actor, self._experience, games, self._averaging)

    def training(self) -> contextlib.AbstractContextManager[None]:
        """Inside it the policy has its latest weights, and not their average."""
        return contextlib.nullcontext() if self._averaging is None else self._averaging.training()

    def run(self, steps: int, info_keys: Sequence[str]) -> Totals:
        with self.training():
            return super().run(steps, info_keys)

    def _match(self, side: LearningSide) -> Match:
        envs, maker = self.envs, self.envs.maker
        assert maker.survey is not None and envs.task.group is not None
        if envs.match is not None:
            envs.match.hand_over(envs.match.learners[0], side, keep=bool(self._saved))
            return envs.match
        sides: dict[str, Side] = dict.fromkeys(envs.task.group.agents, side)
        for agents, policy in self._others().items():
            sides |= sides_of(policy, maker, agents)
        if missing := [agent for agent in maker.survey.agents if agent not in sides]:
            raise UsageError(f"This agent does not play {missing[0]}, so it trains only in a Team.")
        envs.match = envs.new_match(sides, envs.settings.num_envs, self.learner.seed)
        envs.match.resume(self._saved, int(self.learner.steps.numpy()))
        return envs.match

    def _open(self) -> GameLoop | CompiledGameLoop:
        if self._loop is None:
            size = self._settings.num_envs, self._settings.rollout_length
            side = self.side(size[0])
            if (game := self._tensor_env) is not None:
                self._loop = CompiledGameLoop(game, side, size, self._saved)
            else:
                self._loop = GameLoop(self._match(side), side, size[1], self.envs.any_thread)
        return self._loop

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        rollouts = self._rollouts_for(steps)
        totals = self._open().run(rollouts, info_keys)
        compiled = self._tensor_env is not None
        return self._against_random.count(totals, compiled) if self._self_play else totals

    def gauges(self) -> dict[str, float]:
        steps = int(self.learner.steps.numpy())
        scores = self._against_random.gauges(self.learner.seed, steps)
        return self._actor.exploration.gauges(steps) | scores

    def rate(self, evaluator: GameEvaluator, games: int, *options: Any) -> float:
        """The policy's rating, from about `games` games. `options` follow `against`'s seed."""
        seed = derive_seed(self.learner.seed, "rating", self.step)

        def play(weights: Any, count: int) -> Evaluation:
            act = functools.partial(self._actor.act, weights=weights)
            rival = RANDOM if weights is None else Earlier(evaluator.lineup.policy, act)
            return evaluator.against(rival, count, seed, *options)

        return self._ladder.rate([np.array(x) for x in self._actor.policy.weights], play, games)

    def finish(self, use_averages: Callable[[], object]) -> None:
        super().finish(use_averages)
        self._against_random.close()

    def pool(self) -> EnvPool:
        if self._tensor_env is not None:
            return TensorPool(self._tensor_env)
        self._open()
        self._against_random.close()  # Its envs would miss the change.
        return cast(Match, self.envs.match).pool

    def _snapshot(self) -> Arrays:
        return self._saved if self._loop is None else self._loop.snapshot()

    def _drop_loop(self) -> None:
        self._saved, self._loop = self._snapshot(), None
        self._against_random.close()

    def state(self, replay: bool) -> StateDict:
        state = prefixed("running/loop", self._snapshot()) | prefixed(
            "ladder", self._ladder.state()
        )
        return state | (prefixed("averaging", self._averaging.state()) if self._averaging else {})

    def restore(self, stored: Stored) -> None:
        self._saved = stored.under("running/loop").arrays()
        self._ladder.restore(stored.under("ladder"))
        if self._averaging is not None:
            self._averaging.restore(stored.under("averaging"))
