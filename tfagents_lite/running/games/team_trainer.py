"""Training the members of a team from the same games."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfagents_lite.envs.games.play import Side, waiting
from tfagents_lite.learner import Learner
from tfagents_lite.running.fit import Trainer
from tfagents_lite.running.games.learning import LearningSide
from tfagents_lite.running.games.match import Match
from tfagents_lite.running.games.scoring import sides_of
from tfagents_lite.running.games.trainer import GameTrainer, RandomGames
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.values import Totals


class TeamTrainer(Trainer):
    """A lone learner runs its own compiled loop. Several take turns, with Python between them."""

    def __init__(
        self,
        members: Callable[[], Mapping[str, GameTrainer]],
        fixed: Callable[[], Mapping[tuple[str, ...], Any]],
        seed: int,
        against_random: RandomGames | None,
    ) -> None:
        """`members` is a function, since a member's `configure` replaces its trainer."""
        self._members, self._fixed, self._seed = members, fixed, seed
        self._against_random = against_random
        self.requested = self._left_at = self.step
        self.saved: Arrays = {}
        self._match: Match | None = None
        # Each member's side, with the trainer that it is from and the steps that it was left at.
        self._sides: dict[str, tuple[LearningSide, GameTrainer, int]] = {}

    @property
    def _lead(self) -> GameTrainer:
        return next(iter(self._members().values()))

    @property
    def _alone(self) -> bool:
        return len(self._members()) == 1

    @property
    def learner(self) -> Learner:  # type: ignore[override]
        return self._lead.learner

    @property
    def step(self) -> int:
        return sum(int(x.learner.steps.numpy()) for x in self._members().values())

    @property
    def tags(self) -> list[str]:
        if self._alone:
            return self._lead.tags
        own = [f"{tag}/{k}" for k, x in self._members().items() for tag in x.learner.metrics.tags]
        return own + self._lead.return_tags

    @property
    def warmup_end(self) -> int:
        return max(member.warmup_end for member in self._members().values())

    def last_step(self, count: int) -> int:
        # A member may have trained alone since.
        return (self.requested if self.step == self._left_at else self.step) + count

    def begin(self, last: int, info_keys: Sequence[str]) -> None:
        for member in self._members().values():
            member.begin(member.step + last - self.step, info_keys)
        self.requested = last

    def settle(self) -> None:
        self.requested, self._left_at = min(self.requested, self.step), self.step
        for member in self._members().values():
            member.settle()

    def title(self) -> str:
        members = ", ".join(f"{k}: {x.learner.name}" for k, x in self._members().items())
        what, how = self.describe()
        return f"Team ({members}) {what}, seed {self._seed}, on {self.learner.placement}{how}"

    def describe(self) -> tuple[str, str]:
        what, how = self._lead.describe()
        return what, how if self._alone else RandomGames.NOTE * bool(self._against_random)

    def run(self, steps: int, info_keys: Sequence[str]) -> Totals:
        if self._alone:
            return self._lead.run(steps, info_keys)

        def inside(members: list[tuple[str, GameTrainer]]) -> Totals:
            """Runs in each member's `run`, which deals with its errors and its logs."""
            if not members:
                return self.advance(steps, info_keys)
            (name, member), *rest = members
            with member.training():
                totals, own = member.learner.run(inside, rest)
            return totals | {f"{tag}/{name}": x for tag, x in own.items()}

        return inside(list(self._members().items()))

    def _open(self) -> Match:
        members, envs = self._members(), self._lead.envs
        games = max(member.envs.settings.num_envs for member in members.values())
        if self._match is not None and self._match.pool.size != games:
            self.close()
        for name, member in members.items():
            member.before_steps()
            old, trainer, step = self._sides.get(name, (None, None, 0))
            if old is None or trainer is not member or step != member.step:
                self._sides[name] = (side := member.side(games)), member, member.step
                if old is not None and self._match is not None:
                    self._match.hand_over(old, side, keep=step == member.step)
            if member.envs.match is not None:
                member.envs.match.games = []  # They may be in the same env object.
        if self._match is None:
            sides: dict[str, Side] = {}
            for side, *_ in self._sides.values():
                sides |= dict.fromkeys(side.agents, side)
            for agents, policy in self._fixed().items():
                sides |= sides_of(policy, envs.maker, agents)
            self._match = envs.new_match(sides, games, self._seed)
            self._match.resume(self.saved, self.step)
        return self._match

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        match, left = self._open(), steps
        match.info_keys, learners = info_keys, match.learners
        with match.dropped_on_error():
            if not match.games:
                match.start()
            while left > 0:
                # The side that most games wait for, so that they fall into step.
                side, seats = max(waiting(match.games).items(), key=lambda pair: len(pair[1]))
                match.play(side, seats)
                left -= sum(learner.learn_from_ready() for learner in learners)
        self._sides = {k: (side, x, x.step) for k, (side, x, _) in self._sides.items()}
        totals = match.drain()
        return totals if self._against_random is None else self._against_random.count(totals)

    def gauges(self) -> dict[str, float]:
        if self._alone:
            return self._lead.gauges()
        found = {
            f"{tag}/{k}": y for k, x in self._members().items() for tag, y in x.gauges().items()
        }
        scorer = self._against_random
        return found if scorer is None else found | scorer.gauges(self._seed, self.step)

    def finish(self, use_averages: Callable[[], object]) -> None:
        self._lead.finish(use_averages)
        if self._against_random is not None:
            self._against_random.close()

    def state(self) -> Arrays:
        return self.saved if self._match is None else self._match.snapshot()

    def close(self) -> None:
        if self._match is not None:
            self.saved, self._sides = self.state(), {}
            self._match.pool.close()
            self._match = None
