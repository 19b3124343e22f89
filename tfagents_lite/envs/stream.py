"""Endless training episodes from Gymnasium envs, which can be picked up again mid-episode."""

import struct

import numpy as np

from tfagents_lite.envs.batch import EnvBatch, Totals, views
from tfagents_lite.envs.wrappers import success_in
from tfagents_lite.ops import derive_seed
from tfagents_lite.spaces.task import Arrays

# An episode that never ends must not grow its record for ever.
LONGEST_RECORD = 100_000


class EpisodeStream:
    """Steps every env and restarts those that end.

    Each episode is reset with a seed of its own, so that this seed and the actions since
    determine it. A lost life ends an episode for the learner only: the game goes on, and is
    logged and recorded as a whole.
    """

    def __init__(self, envs: EnvBatch, seed: int, record: bool, may_replay: bool = True) -> None:
        self.envs, self._seed, self._may_replay = envs, seed, may_replay
        self._record = record and not envs.pool.lockstep
        self._rows = list(range(envs.size))
        self.episodes = [0] * envs.size
        self._returns, self._lengths = [0.0] * envs.size, [0] * envs.size
        # Each env's actions in its present episode, at `_action_bytes` bytes each.
        self._actions = [bytearray() for _ in self._rows]
        self._action_bytes = 0
        self._finished: list[tuple[float, int, bool | None]] = []
        self._has_success = False
        self._signals = struct.Struct(f"{3 * envs.size}f")
        self.result_size = 2 * envs.packed.size + 3 * envs.size

    def _seed_of(self, row: int) -> int:
        return derive_seed(self._seed, "episode", self.envs.first_env + row, self.episodes[row])

    def _open(self, rows: list[int]) -> list[int]:
        for row in rows:
            self.episodes[row] += 1
            self._returns[row], self._lengths[row], self._actions[row] = 0.0, 0, bytearray()
        return [self._seed_of(row) for row in rows]

    def start(self) -> Arrays:
        """Drop the episodes in progress and begin new ones."""
        self.envs.start(self._open(self._rows))
        return self.envs.observation

    def step_packed(self, actions: np.ndarray) -> bytes:
        """As float32s: the observation to act on, the step's true outcome, and three signals.

        These are each env's reward, then whether its episode terminated, then whether it ended.
        """
        envs = self.envs
        outcomes = envs.step(self._rows, actions)
        following = final = envs.packed.tobytes()
        rewards, terminals, ends, ended = [], [], [], []
        taken = actions.tobytes()
        width = self._action_bytes = len(taken) // envs.size
        for row, (reward, terminated, truncated) in enumerate(outcomes):
            self._returns[row] += reward
            self._lengths[row] += 1
            rewards.append(reward)
            terminals.append(terminated)
            ends.append(terminated or truncated)
            if terminated or truncated:
                ended.append(row)
                success = success_in(envs.infos[row])
                self._finished.append((self._returns[row], self._lengths[row], success))
            elif self._record and self._lengths[row] <= LONGEST_RECORD:
                self._actions[row] += taken[row * width : (row + 1) * width]
        if ended or envs.lost_life:
            for row in envs.lost_life:
                terminals[row] = ends[row] = True
            envs.restart_stacks(envs.lost_life)
            if ended:
                envs.reset(ended, self._open(ended))
            following = envs.packed.tobytes()
        return following + final + self._signals.pack(*rewards, *terminals, *ends)

    def step(self, actions: np.ndarray) -> tuple[Arrays, Arrays, np.ndarray]:
        """The same as arrays, with the signals as `[envs, 3]`."""
        result, half = np.frombuffer(self.step_packed(actions), np.float32), self.envs.packed.size
        following, final, signals = np.split(result, [half, 2 * half])
        task, size = self.envs.task, self.envs.size
        return views(task, size, following), views(task, size, final), signals.reshape(3, -1).T

    def drain(self) -> Totals:
        """The sum and count of everything to log since the last call."""
        totals = self.envs.drain_info()
        if self._finished:
            returns, lengths, successes = zip(*self._finished, strict=True)
            totals["train/return"] = (sum(returns), len(returns))
            totals["train/length"] = (sum(lengths), len(lengths))
            # Some envs set the key only when they succeed.
            self._has_success |= any(success is not None for success in successes)
            if self._has_success:
                totals["train/success"] = (sum(map(bool, successes)), len(successes))
        self._finished = []
        return totals

    def snapshot(self) -> Arrays:
        state = {
            "episodes": np.array(self.episodes),
            "lengths": np.array(self._lengths),
            "returns": np.array(self._returns),
            "steps": np.array(self.envs.steps),
        }
        if self._record and max(self._lengths) <= LONGEST_RECORD:
            for row, taken in enumerate(self._actions):
                table = np.frombuffer(bytes(taken), np.uint8)
                state[f"actions/{row}"] = table.reshape(-1, self._action_bytes) if taken else table
        return state

    def restore(self, state: Arrays, observation: Arrays, dtype: np.dtype) -> str | None:
        """Replay the episodes in `state`. If they do not lead to `observation`, say why."""
        self.episodes = state["episodes"].tolist()
        try:
            if self.envs.pool.lockstep:
                return "a VectorEnv's episodes cannot be replayed one by one"
            if not self._record:
                return "exact_resume is off"
            if not self._may_replay and state["lengths"].any():
                return (
                    "replaying their actions might repeat effects outside the env "
                    "(if it is a simulator, set exact_resume=True)"
                )
            if "actions/0" not in state:
                return f"they were not recorded, or are over {LONGEST_RECORD:,} steps long"
            return self._replay(state, observation, dtype)
        finally:
            self.envs.steps = state["steps"].tolist()
            self.envs.drain_info()

    def _replay(self, state: Arrays, observation: Arrays, dtype: np.dtype) -> str | None:
        lengths, shape = state["lengths"].tolist(), self.envs.task.actions.shape
        self.envs.start([self._seed_of(row) for row in self._rows])
        self._returns, self._lengths = [0.0] * self.envs.size, lengths
        self._actions = [bytearray(state[f"actions/{row}"].tobytes()) for row in self._rows]
        actions = np.zeros((self.envs.size, *shape), dtype)
        self._action_bytes = actions.nbytes // self.envs.size
        for step in range(max(lengths)):
            rows = [row for row in self._rows if step < lengths[row]]
            for row in rows:
                actions[row] = np.frombuffer(
                    state[f"actions/{row}"][step].tobytes(), dtype
                ).reshape(shape)
            for row, (reward, *flags) in zip(
                rows, self.envs.step(rows, actions[rows]), strict=True
            ):
                if any(flags):
                    return f"env {row} ended early when its actions were replayed"
                self._returns[row] += reward
            if self.envs.lost_life:
                self.envs.restart_stacks(self.envs.lost_life)
        same = all(np.array_equal(observation[k], v) for k, v in self.envs.observation.items())
        if not same or self._returns != state["returns"].tolist():
            return "the same seed and actions led the env somewhere else"
        return None
