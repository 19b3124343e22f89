"""A Pgx game as a PettingZoo env, for all that is played from Python: opponents and teams."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pettingzoo
from gymnasium import Space

from tfagents_lite.envs.environment import Environment
from tfagents_lite.spaces.fields import MASK


class PgxGame(pettingzoo.AECEnv):
    """The agents are Pgx's players. Pgx draws which of them begins, and shows only the mover."""

    def __init__(self, env: Any, compiled: Environment, init: Any, step: Any) -> None:
        super().__init__()
        self.compiled, self._init, self._step = compiled, init, step
        """The same game as tensor code, for self-play."""
        self.metadata = {"name": f"pgx/{env.id}", "render_modes": []}
        self.possible_agents = [f"player_{index}" for index in range(env.num_players)]
        self._generator = np.random.default_rng()

    def observation_space(self, agent: str) -> Space:
        return self.compiled.observation_space

    def action_space(self, agent: str) -> Space:
        return self.compiled.action_space

    def _key(self) -> np.ndarray:
        return self._generator.integers(2**32, size=2, dtype=np.uint32)

    def _take(self, state: Any) -> None:
        self._state, agents = state, self.agents
        self.rewards = dict(zip(agents, np.asarray(state.rewards).tolist(), strict=True))
        self.terminations = dict.fromkeys(agents, bool(np.asarray(state.terminated)))
        self.truncations = dict.fromkeys(agents, bool(np.asarray(state.truncated)))
        self.agent_selection = self._mover = agents[int(np.asarray(state.current_player))]

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None:
            self._generator = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}
        self._take(self._init(self._key()))

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        space: Any = self.compiled.observation_space
        seen = {"observation": self._state.observation, MASK: self._state.legal_action_mask}
        return {k: np.asarray(x, space[k].dtype) * (agent == self._mover) for k, x in seen.items()}

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0.0
        self._take(self._step(self._state, np.int32(action), self._key()))
        self._accumulate_rewards()


def maker_of(env: Any, compiled: Environment) -> Callable[[], PgxGame]:
    """Its games share their compiled functions."""
    init, step = jax.jit(env.init), jax.jit(env.step)
    return lambda: PgxGame(env, compiled, init, step)
