"""Simulated logs of offers to customers, on which any policy's true return can be measured.

A customer has five tastes that drift, and a loyalty that good offers raise.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl
from tfagents_lite.running.playable import Playable
from tfagents_lite.spaces.task import Arrays

GAMMA, OFFERS = 0.95, 4
Rule = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Shop:
    """`world` draws its tastes. `exploring` is the share of random offers, or the noise's size.

    The logging policy is `rule(skill)` with that much exploring.
    """

    world: int
    continuous: bool
    steps: int
    exploring: float
    skill: float = 0.0

    def _scores(self, seen: np.ndarray, part: int) -> np.ndarray:
        random = np.random.default_rng([self.world, part])
        slopes, bends = random.normal(0, 0.5, (2, 5, OFFERS))
        return seen[:, :5] @ slopes + np.where(seen[:, :5] @ bends > 0.3, 0.7, -0.3)

    def _liking(self, seen: np.ndarray, action: np.ndarray) -> np.ndarray:
        scores = self._scores(seen, 0)
        if self.continuous:
            return 1 - 2.5 * np.abs(action[:, 0] - 0.7 * np.tanh(scores[:, 0])) ** 1.5
        return np.tanh(scores[np.arange(len(seen)), action])

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        return 0.7 * np.tanh(scores[:, :1]) if self.continuous else scores.argmax(axis=1)

    def best(self, seen: np.ndarray) -> np.ndarray:
        """What a customer likes most raises both today's reward and later ones."""
        return self._choose(self._scores(seen, 0))

    def rule(self, skill: float) -> Rule:
        """From the old policy's favourite offer, at a `skill` of 0, to the best at 1."""
        old = lambda seen: 0.3 * self._scores(seen, 0) + 0.7 * self._scores(seen, 1)  # noqa: E731
        return lambda seen: self._choose(skill * self._scores(seen, 0) + (1 - skill) * old(seen))

    def policy(self, rule: Rule) -> Playable:
        """`rule` for `estimate_return`, which would call a function once for every row."""

        class Batched(Playable):
            def _policy_memory(self) -> None:
                return None

            def _actions(self, task: object, fields: Arrays, draw: int | None) -> Arrays:
                return {"action": rule(fields["observation"])}

        return Batched()

    def _logging(self, seen: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        usual, share = self.rule(self.skill)(seen), self.exploring
        if self.continuous:
            return [np.clip(usual + share * random.normal(size=usual.shape), -1, 1), usual[:, 0]]
        other = random.integers(OFFERS, size=len(seen))
        action = np.where(random.random(len(seen)) < share, other, usual)
        return [action, share / OFFERS + (1 - share) * (action == usual)]

    def _play(self, rule: Rule | None, episodes: int, seed: int) -> list[np.ndarray]:
        """Columns of `[episodes, steps]`, the last of which says which steps took place."""
        random = np.random.default_rng([self.world, seed, 7])
        seen = random.normal(size=(episodes, 5)).astype(np.float32)
        alive, rows = np.ones(episodes, bool), []
        loyalty = np.zeros(episodes)
        for _ in range(self.steps):
            before = np.column_stack([seen, loyalty])
            action, chance = (rule(before), loyalty) if rule else self._logging(seen, random)
            liking = self._liking(seen, action)
            reward = 3 + liking + loyalty + 1.5 * random.normal(size=episodes)
            loyalty = 0.7 * loyalty + 0.2 * liking
            seen = (0.8 * seen + 0.6 * random.normal(size=seen.shape)).astype(np.float32)
            left = (random.random(episodes) < 0.07 - 0.03 * np.tanh(liking)) | (self.steps == 1)
            rows.append([before, action, reward, np.column_stack([seen, loyalty]), left, chance])
            rows[-1].append(alive)
            alive = alive & ~left
        return [np.stack(column, axis=1) for column in zip(*rows, strict=True)]

    def log(self, episodes: int, seed: int = 0, probabilities: bool = True) -> tfl.Dataset:
        *columns, alive = self._play(None, episodes, seed)
        before, action, reward, after, left, chance = (x[alive] for x in columns)
        last = np.broadcast_to(np.arange(self.steps) == self.steps - 1, alive.shape)[alive]
        return tfl.Dataset.from_arrays(
            *(before.astype(np.float32), action, reward, after.astype(np.float32)),
            *(left, last & ~left),
            probabilities=chance if probabilities and not self.continuous else None,
            observation_space=spaces.Box(-np.inf, np.inf, (6,)),
            action_space=spaces.Box(-1, 1, (1,)) if self.continuous else spaces.Discrete(OFFERS),
        )

    def value(self, rule: Rule | None, episodes: int = 100_000) -> float:
        """The true mean return of a rule that takes batches, or of the logging policy."""
        columns = self._play(rule, episodes, 10**6)
        return float((columns[2] * columns[-1]).mean(axis=0) @ GAMMA ** np.arange(self.steps))
