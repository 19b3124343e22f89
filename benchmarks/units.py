"""Train the defaults on twins in other units, and score them in the original ones.

python benchmarks/units.py ddpg-pendulum-mixed    # measures this cell again
python benchmarks/units.py                        # measures whatever has no result yet
"""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import trials

RESULTS = Path(__file__).parent / "results" / "units.jsonl"


class Units(NamedTuple):
    """`scale` and `offset` repeat over the observation's elements."""

    title: str
    reward: float = 1.0
    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)

    def convert(self, observation: Any) -> Any:
        scale, offset = (np.resize(x, observation.shape[-1]) for x in (self.scale, self.offset))
        return observation * np.float32(scale) + np.float32(offset)


class Task(NamedTuple):
    """A `sparse` one pays 1 for ending the episode, and nothing else."""

    agent: str
    env: str
    steps: int
    sparse: bool = False

    @property
    def name(self) -> str:
        return f"{self.agent}-{self.env.split('-')[0]}{'-sparse' * self.sparse}".lower()


COLUMNS = {
    "plain": Units("As it is"),
    "large-reward": Units("Reward × 10⁴", reward=1e4),  # noqa: RUF001
    "small-reward": Units("Reward × 10⁻⁴", reward=1e-4),  # noqa: RUF001
    "offset": Units("Observation × 10³ + 10⁵", scale=(1e3,), offset=(1e5,)),  # noqa: RUF001
    "small": Units("Observation × 10⁻⁵", scale=(1e-5,)),  # noqa: RUF001
    "mixed": Units("Mixed", scale=(1e-6, 1e6, 1), offset=(0, 0, 1e3)),
}
TASKS = [
    *(Task(agent, "Pendulum-v1", 8000) for agent in ("DDPG", "TD3", "SAC")),
    Task("PPO", "Pendulum-v1", 100_000),
    Task("DQN", "Acrobot-v1", 25_000),
    Task("A2C", "Acrobot-v1", 200_000),
    Task("DDPG", "MountainCarContinuous-v0", 15_000, sparse=True),
    Task("DQN", "Acrobot-v1", 25_000, sparse=True),
]
ROWS = {
    f"{task.name}-{name}": (task, units)
    for task in TASKS
    for name, units in COLUMNS.items()
    if not task.sparse or name == "plain" or units.reward != 1
}


def measure(name: str, seed: int) -> None:
    import tensorflow as tf

    import tfagents_lite as tfl
    from tfagents_lite.envs.classic import TWINS

    task, units = ROWS[name]
    twin = TWINS[f"tf/{task.env}"]

    class Converted(twin):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, twin.observation_space.shape)

        def advance(self, state: Any, action: Any, key: Any) -> Any:
            state, reward, ended = super().advance(state, action, key)
            return state, units.reward * tf.cast(ended if task.sparse else reward, "float32"), ended

        def observe(self, state: Any) -> Any:
            return units.convert(super().observe(state))

    def original() -> gymnasium.Env:
        env, space = gymnasium.make(task.env), Converted.observation_space
        return gymnasium.wrappers.TransformObservation(env, units.convert, space)

    with getattr(tfl, task.agent)(Converted, seed=seed) as agent:
        agent.fit(task.steps, verbose=0)
        score = agent.evaluate(original, 50, trials.SCORING_SEED + seed)
    trials.record(RESULTS, name, seed, score=score.mean_return)


if __name__ == "__main__":
    seeds = dict.fromkeys(ROWS, range(3))
    trials.run(__doc__, measure, seeds, trials.newest(RESULTS, "row"), per_process=12)
