"""Whatever a user does in whatever order, an agent learns only from steps that happened."""

import functools

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ALL, actions_for, replayed, small, train
from tests.helpers.envs import Ledger

CHOICES = {
    "num_envs": [1, 1, 2, 3, 5],
    "rollout_length": [1, 2, 5],
    "replay_capacity": [7, 30, 200],
    "prioritized": [False, True],
    "n_step": [1, 3],
    "population_size": [2, 4],
}


def windows(seen, depth):
    """Each `(action, reward, discount, next observation)` that up to `depth` real steps give."""
    for action, following, reward, terminated, truncated in Ledger.happened.get(seen.tobytes(), ()):
        yield action, reward, 0.5 * (not terminated), following
        if depth > 1 and not (terminated or truncated):
            for _, more, discount, last in windows(following, depth - 1):
                yield action, reward + 0.5 * more, 0.5 * discount, last


def assert_replay_is_real(agent):
    drawn = replayed(agent, 64, n_step=3)
    before, after = (
        x["observation"].reshape(64, -1, 2) for x in (drawn.observation, drawn.next_observation)
    )
    for row in range(64):
        found = [np.sum(drawn.action[row]), drawn.reward[row], drawn.discount[row], *after[row, -1]]
        real = [[*window[:3], *window[3]] for window in windows(before[row, -1], 3)]
        assert any(np.allclose(found, x, atol=1e-5) for x in real), (before[row], found, real)
        for stack in (before[row], after[row]):
            ages = np.maximum(stack[-1, 1] - np.arange(len(stack))[::-1] / 16, 0)
            assert stack.tolist() == [[stack[-1, 0], age] for age in ages]


def watching(name):
    class Watching(getattr(tfl, name)):
        """Checks what it is given, and leaves the slow arithmetic out."""

        def train_step(self, batch, key):
            if name == "PGPE":
                assert (batch.returns.numpy() != 0).all()
                return {}
            for seen, action in zip(batch.observation.numpy(), batch.action.numpy(), strict=True):
                taken = [step[0] for step in Ledger.happened[seen.reshape(-1, 2)[-1].tobytes()]]
                assert np.isclose(taken, np.sum(action), atol=1e-5).any()
            return {"td_error": batch.reward} if hasattr(batch, "reward") else {}

    return Watching


def observe(agent, env, steps):
    depth = agent.settings.frame_stack
    frames = [env.reset(seed=agent.steps)[0]] * depth
    for _ in range(steps):
        seen = np.squeeze(frames[-depth:])
        action = agent.act(seen, deterministic=False)
        frame, reward, *flags, _ = env.step(action)
        frames.append(frame)
        agent.observe(seen, action, reward, np.squeeze(frames[-depth:]), *flags)
        if any(flags):
            break
    agent.update()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stack"), [*((name, 1) for name in ALL), ("DQN", 3), ("SAC", 2)])
def test_every_sampled_transition_is_one_that_happened(name, stack):
    rng, kind = np.random.default_rng([ALL.index(name), stack]), watching(name)
    Ledger.happened.clear()  # Other tests play the same episodes.
    env, fields = functools.partial(Ledger, actions_for(name)), kind.Settings.model_fields
    fields = fields.keys() - ({"n_step"} if name == "Bandit" else set())
    settings = {"run_eagerly": True, "normalize_observations": False, "frame_stack": stack}
    agent = small(name, env, kind=kind, num_envs=1, **settings)
    train(agent, 20)
    for _ in range(24):
        changes = {k: rng.choice(x).item() for k, x in CHOICES.items() if k in fields}
        changes = {k: x for k, x in changes.items() if rng.random() < 0.4}
        move, steps = rng.choice(["fit", "fit", "observe", "load", "configure"]), agent.steps
        if move == "fit":
            train(agent, int(rng.integers(1, 12)))
        elif move == "observe" and name != "PGPE":
            agent.configure(num_envs=1)
            observe(agent, env(), rng.integers(1, 4))
        elif move == "load":
            agent = tfl.load(agent.save("agent.tfl"), env, {"Watching": kind}, **changes)
            assert agent.steps == steps
        else:
            agent.configure(**changes, seed=int(rng.integers(3)))
        if "replay_capacity" in fields:
            assert_replay_is_real(agent)
    assert agent.updates >= 3
