"""Playing one episode with each of many versions of a policy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.episodes import play
from tfagents_lite.envs.tensors import FlatEnvironment, Step
from tfagents_lite.experience.generations import Played
from tfagents_lite.networks.models import unflatten
from tfagents_lite.ops import fold_key
from tfagents_lite.policies.actor import Actor
from tfagents_lite.spaces.task import Arrays


def play_in_graph(
    actor: Actor,
    members: tf.Tensor,
    counted: int,
    envs: Sequence[FlatEnvironment],
    keys: Sequence[tf.Tensor],
    max_steps: int,
) -> tuple[Played, Any]:
    """Play `members`, which fill `envs` in order. Also returns the last step, and if it was sound.

    Envs with equal keys pose equal episodes. Only the first `counted` rows add to the moments.
    """
    policy = actor.policy
    weights = unflatten(members, policy.trainable_weights)
    sizes = [env.env.num_envs for env in envs]
    total = sum(sizes)
    counts = tf.cast(tf.range(total) < counted, tf.float32)

    def join(parts: Sequence[Any]) -> Any:
        return tf.nest.map_structure(lambda *xs: tf.concat(xs, axis=0), *parts)

    def body(time: Any, states: Any, seen: Any, playing: Any, played: Played, _: Any) -> Any:
        fields = join(seen)
        actions = tf.split(actor.best(fields, weights), sizes)
        # The key's second word counts generations, so time goes into the first.
        results = [
            env.step(state, observation, action, fold_key(key, "step") + tf.stack([time, 0]))
            for env, state, observation, action, key in zip(
                envs, states, seen, actions, keys, strict=True
            )
        ]
        step = join([step for _, step in results])
        sound = (
            envs[0].sound(fields)
            & envs[0].sound(step.final, step.terminated)
            & tf.reduce_all(tf.math.is_finite(step.reward))
        )
        played = Played(
            played.returns + tf.cast(playing * step.reward, tf.float64),
            played.lengths + tf.cast(playing, tf.int64),
            played.moments + policy.preprocessor.moments(fields, playing * counts),
        )
        return (
            time + 1,
            [state for state, _ in results],
            [part.observation for _, part in results],
            playing * (1.0 - step.ended),
            played,
            (sound, fields, step),
        )

    def unfinished(time: Any, states: Any, seen: Any, playing: Any, played: Any, last: Any) -> Any:
        return (time < max_steps) & tf.reduce_any(playing > 0) & last[0]

    states, seen = map(
        list, zip(*(env.reset(key) for env, key in zip(envs, keys, strict=True)), strict=True)
    )
    fields, flags = join(seen), tf.zeros(total)
    nothing = Played(
        tf.zeros(total, tf.float64),
        tf.zeros(total, tf.int64),
        tf.zeros((3, policy.preprocessor.width), tf.float64),
    )
    last = (tf.constant(True), fields, Step(fields, fields, flags, flags, flags))
    start = (tf.constant(0), states, seen, tf.ones(total), nothing, last)
    time, _, _, _, played, last = tf.while_loop(unfinished, body, start, parallel_iterations=1)
    return played, (time, *last)


def play_in_envs(
    envs: EnvBatch,
    act: Any,
    rows: Sequence[int],
    counted: int,
    seeds: Sequence[int],
    max_steps: int,
    stop: Callable[[], bool] = lambda: False,
) -> Played:
    """Play the members `rows`. `act` takes the fields with each row's `member_` and `weight_`."""
    members = np.array(rows, np.int32)
    seen: list[np.ndarray] = []

    def choose(fields: Arrays, episode: np.ndarray, playing: np.ndarray) -> np.ndarray:
        weight = (playing & (members[episode] < counted)).astype(np.float32)
        result = act({**fields, "member_": members[episode], "weight_": weight})
        seen[:] = [sum(seen, result["moments"])]
        return np.asarray(result["action"])

    returns, lengths, _ = play(envs, choose, [seeds[row] for row in rows], max_steps, stop)
    return Played(returns, lengths, seen[0])
