"""A rating curve for self-play, from games against earlier versions of the policy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tfagents_lite.envs.games.play import PolicySide, Side
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.running.evaluation import Evaluation
from tfagents_lite.running.games.scoring import Plays
from tfagents_lite.state import StateDict, Stored


def elo(opponents: Sequence[float], points: Sequence[float], games: Sequence[int]) -> float:
    """The likeliest rating of one who scored `points` against these ratings. A draw is half."""
    from scipy.optimize import brentq

    # One more draw against the strongest keeps a clean sweep finite.
    ratings, counts = np.array([*opponents, max(opponents)]), np.array([*games, 1])

    def surplus(rating: float) -> float:
        return float(sum(points) + 0.5 - np.sum(counts / (1 + 10 ** ((ratings - rating) / 400))))

    return float(brentq(surplus, ratings.min() - 10_000, ratings.max() + 10_000))


class Earlier(NamedTuple):
    """An earlier version of `policy`, which `act` stands for."""

    policy: Plays
    act: Callable[..., Any]

    def sides_in(
        self, maker: EnvMaker, agents: Sequence[str], deterministic: bool | None = None
    ) -> dict[str, Side]:
        sides = self.policy.sides_in(maker, agents, deterministic)
        for side in sides.values():
            cast(PolicySide, side).act = self.act
        return sides


class Ladder:
    """Earlier versions with their ratings. Random play has 0.

    Version 13 is kept beside 12 and 8, the numbers that its binary digits start with. So a rating
    is a few comparisons from random play, however long the run, and their errors do not pile up.
    """

    def __init__(self) -> None:
        self._versions: dict[int, tuple[float, list[np.ndarray]]] = {}

    def rate(
        self, weights: list[np.ndarray], play: Callable[[Any, int], Evaluation], games: int
    ) -> float:
        """Rate `weights` and add them. `play` takes a version's weights or None, and a count."""
        rivals = [(0.0, None), *self._versions.values()]
        each = 2 * -(-games // (2 * len(rivals)))
        results = [play(theirs, each) for _, theirs in rivals]
        points = [float(np.sum(x.outcomes + 1) / 2) for x in results if x.outcomes is not None]
        rating = elo([rating for rating, _ in rivals], points, [each] * len(rivals))
        number = max(self._versions, default=0) + 1
        starts = {number >> shift << shift for shift in range(number.bit_length())}
        self._versions = {k: x for k, x in self._versions.items() if k in starts}
        self._versions[number] = rating, weights
        return rating

    def state(self) -> StateDict:
        state: StateDict = {}
        for number, (rating, weights) in self._versions.items():
            state |= {f"{number}/{i}": x for i, x in enumerate([np.array(rating), *weights])}
        return state

    def restore(self, stored: Stored) -> None:
        for number in dict.fromkeys(name.partition("/")[0] for name in stored.state):
            rating, *weights = stored.under(number).arrays().values()
            self._versions[int(number)] = float(rating), weights
