"""The work that every library is given. Each env step and each update is the same size for all."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    algorithm: str
    env: str
    hidden: tuple[int, ...]
    batch: int
    num_envs: int
    rollout: int
    updates_per_rollout: int
    warmup: int
    libraries: tuple[str, ...]
    lstm_units: int = 0
    env_seconds: float = 0.0
    """For how long each step computes, if that is made longer."""

    @property
    def rollout_steps(self) -> int:
        return self.num_envs * self.rollout


# This package on a registered env, on a user's own, with no threads set, and on the twin.
# "env" is the env alone, and "tfl-learner" has a TensorFlow env that does nothing.
_OURS = ("tfl", "tfl-own", "env", "tfl-learner")
_GYMNASIUM_ONLY = (*_OURS, "sb3", "sbx")
_ALL = (*_OURS, "tfl-unset", "tfl-tf", "sb3", "sbx", "rejax")
_SLOW = ("tfl-own", "tfl-serial", "env", "tfl-learner")  # "tfl-serial" has overlap=False.
_GYMNAX = ("tfl-gymnax", "rejax")
REPLAY_CAPACITY = 20_000
TARGET_UPDATE_STEPS = 1000
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("dqn-small", "DQN", "CartPole-v1", (64, 64), 64, 1, 4, 1, 200, _ALL),
        Workload("a2c", "A2C", "CartPole-v1", (64, 64), 40, 8, 5, 1, 0, (*_ALL[:-2], "rejax")),
        Workload("ddpg-small", "DDPG", "Pendulum-v1", (128, 128), 64, 1, 1, 1, 200, _ALL[:-1]),
        Workload(
            "ddpg-cheetah", "DDPG", "HalfCheetah-v5", (400, 300), 256, 1, 1, 1, 200, _GYMNASIUM_ONLY
        ),
        Workload(
            "ddpg-slow-env", "DDPG", "Pendulum-v1", (128, 128), 64, 1, 1, 1, 200, _SLOW, 0, 400e-6
        ),
        Workload("ppo", "PPO", "CartPole-v1", (64, 64), 64, 1, 2048, 320, 0, _ALL),
        Workload(
            "ppo-lstm", "PPO", "CartPole-v1", (64, 64), 256, 8, 128, 40, 0, (*_OURS, "sb3"), 64
        ),
        Workload(
            "sac-cheetah", "SAC", "HalfCheetah-v5", (256, 256), 256, 1, 1, 1, 200, _GYMNASIUM_ONLY
        ),
        Workload("dqn-pong", "DQN", "ALE/Pong-v5", (), 32, 1, 4, 1, 200, _GYMNASIUM_ONLY),
        Workload("gymnax-cartpole", "PPO", "CartPole-v1", (64, 64), 128, 8, 128, 80, 0, _GYMNAX),
        Workload("gymnax-pendulum", "PPO", "Pendulum-v1", (64, 64), 512, 64, 64, 32, 0, _GYMNAX),
        Workload(
            "gymnax-breakout", "PPO", "Breakout-MinAtar", (64, 64), 512, 64, 128, 48, 0, _GYMNAX
        ),
    ]
}
