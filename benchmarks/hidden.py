"""Classic tasks with their velocities hidden, so that a policy needs memory."""

import gymnasium
import numpy as np


def _showing(env_id: str, kept: list[int], **kwargs: object) -> gymnasium.Env:
    env = gymnasium.make(env_id, **kwargs)
    box = env.observation_space
    space = gymnasium.spaces.Box(box.low[kept], box.high[kept], dtype=np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[kept], space)


for name, kept, limit in (("CartPole", [0, 2], 500), ("Pendulum", [0, 1], 200)):
    kwargs = {"env_id": f"{name}-v1", "kept": kept}
    gymnasium.register(f"{name}NoVelocity-v1", _showing, max_episode_steps=limit, kwargs=kwargs)
