"""Moving steps between a dataset and a buffer."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfagents_lite.datasets import nesting
from tfagents_lite.datasets.dataset import Dataset
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.experience.layout import Layout
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.policies.actor import Actor
from tfagents_lite.policies.policy import Policy


def layout_for(actor: Actor, capacity: int) -> Layout:
    """One env wide, and without priorities."""
    sizes = {"replay_capacity": capacity, "num_envs": 1, "rollout_length": 1, "prioritized": False}
    memory = actor.policy.memory
    return Layout(actor.policy.task, actor.action_spec, sizes, memory.size if memory else 0)


def room_for(steps: Transitions, rows: np.ndarray) -> int:
    """A capacity that also holds the stack of frames which each run of steps starts from."""
    shares_frames = any(map(Layout.is_shared, steps.task.inputs))
    runs = int(np.count_nonzero(_first(steps, rows[:, None])))
    return len(rows) + shares_frames * (runs + 2) * steps.task.frame_stack


def _first(steps: Transitions, rows: np.ndarray) -> np.ndarray:
    return np.asarray(steps.first[rows] | (np.diff(rows, axis=0, prepend=-2) != 1))


def _rollout(steps: Transitions, policy: Policy, rows: np.ndarray, first: np.ndarray) -> Rollout:
    flat, dataset = rows.ravel(), steps.dataset

    def held(rows: np.ndarray) -> np.ndarray:
        return policy.head.from_encoded(steps.actions(rows))

    extras = {}
    if policy.memory:
        # A log has no states of the core, so each sequence's burn-in starts from zero.
        last = np.maximum(flat - 1, 0)
        state = policy.state_after(
            tf.constant(held(last)), tf.cast(dataset.rewards[last], "float32")
        )
        extras["state"] = state.numpy() * ~steps.first[flat, None]
    reward, terminated, first = (
        x.astype(np.float32)
        for x in (dataset.rewards[flat], dataset.terminated[flat], first.ravel())
    )
    before, after = steps.fields(flat), steps.fields(flat, outcome=True)
    rollout: Rollout = tf.nest.map_structure(
        lambda x: tf.constant(x.reshape(*rows.shape, *x.shape[1:])),
        Rollout(before, held(flat), reward, terminated, after, first, extras),
    )
    return rollout


def rollouts(
    steps: Transitions, policy: Policy, rows: np.ndarray, envs: int = 1, longest: int = 2**30
) -> Iterator[Rollout]:
    """`rows` dealt to `envs` columns. The first few are repeated, if the last column needs it."""
    dealt = np.resize(rows, (envs, -(-len(rows) // envs))).T
    first = _first(steps, dealt)
    length = max(1, min(longest, len(next(steps.blocks(rows))) // envs))
    for at in range(0, len(dealt), length):
        yield _rollout(steps, policy, dealt[at : at + length], first[at : at + length])


def fill(buffer: Buffer, steps: Transitions, policy: Policy, rows: np.ndarray) -> None:
    layout = buffer.layout
    # One write must not go round the ring of frames, even if each step starts an episode.
    longest = layout.frames // (2 * layout.stack + 2) if layout.shared else layout.rows
    with tf.device(buffer.variables["span"].device):
        for rollout in rollouts(steps, policy, rows, layout.num_envs, longest):
            buffer.add(rollout)


def dataset_of(buffer: Buffer, policy: Policy) -> Dataset:
    """One env's steps after another's. A break that was no termination counts as a truncation."""
    oldest, end = (int(x) for x in buffer.span())
    envs = buffer.layout.num_envs
    with tf.device(buffer.variables["span"].device):
        rows = tf.tile(tf.range(oldest, end, dtype=tf.int64), [envs])
        found = buffer.steps(rows, tf.repeat(tf.range(envs), end - oldest))
    sent = policy.head.to_env(found.action).numpy()
    found = tf.nest.map_structure(lambda x: x.numpy(), found)
    cut = np.roll((found.first > 0) | (rows.numpy() == oldest), -1)
    return Dataset.from_arrays(
        rewards=found.reward,
        terminated=found.terminated,
        truncated=cut & (found.terminated == 0),
        **nesting.arguments_of(policy.task, found.observation, sent, found.next_observation),
    )
