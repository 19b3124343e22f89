"""What holds for Gymnasium envs, both through the XLA bridge and through the fallback."""

import functools
import os
import signal
import threading
import time
import traceback

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import XLA, replayed, same_weights, small, train, whole_state
from tests.helpers.envs import Counter
from tfagents_lite import bridge
from tfagents_lite.running import relay

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module", params=["XLA bridge", "fallback"])
def way(request):
    if request.param == "XLA bridge" and not tf.__version__.startswith("2.22"):
        pytest.skip("this TensorFlow's interface is not known")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "fallback":
            patch.setattr(bridge, "available", lambda: False)
        yield request.param


class Rig:
    """One compiled agent for many tests, whose envs call `trouble` at each step."""

    def __init__(self, name, **settings):
        self.trouble = None
        self.env = functools.partial(Counter, 6, trouble=self._step)
        self.agent = small(name, self.env, normalize_observations=True, **XLA, **settings)
        train(self.agent, 24)

    def _step(self, env):
        return self.trouble and self.trouble(env)

    def train(self, steps, trouble):
        self.trouble = trouble
        try:
            train(self.agent, steps)
        finally:
            self.trouble = None


@pytest.fixture(scope="module", params=["DQN", "PGPE"])
def rig(request, way):
    return Rig(request.param)


def at_call(number, action):
    calls = iter(range(1, 10**9))
    return lambda env: next(calls) == number and action()


@pytest.mark.slow_after_first
def test_the_first_line_says_which_way_is_in_use(rig, way, capsys):
    rig.agent.fit(1, verbose=2)
    assert capsys.readouterr().out.splitlines()[0].endswith(f"through the {way}")


def test_an_env_is_only_touched_from_the_calling_thread(rig):
    threads = []
    rig.train(40, lambda _: threads.append(threading.get_ident()))
    assert set(threads) == {threading.get_ident()}
    threads.clear()
    other = threading.Thread(
        target=rig.train, args=(40, lambda _: threads.append(threading.get_ident()))
    )
    other.start(), other.join()
    assert set(threads) == {other.ident}


def test_an_envs_exception_arrives_as_itself(rig):
    failure = ZeroDivisionError("mine")

    def explode():
        raise failure

    with pytest.raises(ZeroDivisionError) as caught:
        rig.train(100, at_call(9, explode))
    assert caught.value is failure
    assert traceback.extract_tb(failure.__traceback__)[-1].name == "explode"


def test_ctrl_c_ends_a_stuck_step_and_leaves_the_agent_usable(rig):
    def hang():
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        time.sleep(1000)

    before = rig.agent.steps
    with pytest.raises(KeyboardInterrupt):
        rig.train(1000, at_call(3, hang))
    assert rig.agent.steps == before
    rig.train(20, None)
    assert rig.agent.steps >= before + 20


@pytest.mark.parametrize("change", [{"reward": np.nan}, {"observation": np.float32([np.inf])}])
def test_a_bad_value_is_named_before_anything_learns_from_it(rig, change):
    before = rig.agent.get_weights()
    with pytest.raises(tfl.Error, match=rf"Env 1, step \d+: {next(iter(change))}"):
        rig.train(100, at_call(4, lambda: change))
    np.testing.assert_equal(rig.agent.get_weights(), before)


@pytest.mark.slow_after_first
def test_an_env_may_use_the_agent_and_a_resume_is_exact(rig, monkeypatch):
    monkeypatch.setattr(relay, "_WARY_SECONDS", 0.3)
    agent, seen = rig.agent, []
    rig.train(8, None)
    vouched = {} if isinstance(agent, tfl.PGPE) else {"exact_resume": True}
    loaded = tfl.load(agent.save("agent.tfl"), functools.partial(Counter, 6), **vouched)
    double = tf.function(lambda x: 2 * x)

    def use(env):
        weights = agent.policy.network.weights[0].numpy()
        assert np.isfinite(weights).all() and double(tf.constant(1)) == 2
        seen.append((agent.steps, agent.act([1.0])))

    rig.train(48, use)
    train(loaded, 48)
    np.testing.assert_equal(whole_state(agent), whole_state(loaded))
    assert len({steps for steps, _ in seen}) > 1

    # Now that both are compiled, they can also show that two threads do not mix their steps.
    threads = [threading.Thread(target=train, args=(x, 400)) for x in (agent, loaded)]
    [x.start() for x in threads], [x.join() for x in threads]
    assert agent.steps > 400 and same_weights(agent, loaded)


@pytest.mark.slow
def test_on_any_thread_errors_still_arrive_and_the_agent_is_off_limits(way):
    rig, threads = Rig("A2C", env_thread="any"), []
    rig.train(16, lambda _: threads.append(threading.get_ident()))
    # The fallback's graph is fastest on the caller's thread, so it stays there.
    assert {x == threading.get_ident() for x in threads} == {way == "fallback"}
    with pytest.raises(ZeroDivisionError):
        rig.train(16, lambda _: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        rig.train(10**7, at_call(5, lambda: os.kill(os.getpid(), signal.SIGINT)))
    if way == "XLA bridge":
        with pytest.raises(tfl.Error, match="env_thread='caller'"):
            rig.train(16, lambda _: rig.agent.act([0.0]))


@pytest.mark.parametrize(
    ("env", "settings", "free"),
    [
        ("CartPole-v1", {}, True),
        ("CartPole-v1", {"env_thread": "Caller"}, False),
        ("CartPole-v1", {"env_kwargs": {"render_mode": "rgb_array"}}, False),
        (lambda: gymnasium.make("CartPole-v1"), {}, False),
        (gymnasium.envs.registration.EnvSpec("Own-v0", Counter), {}, False),
    ],
)
def test_only_gymnasiums_own_envs_leave_the_callers_thread(env, settings, free, monkeypatch):
    if hasattr(env, "entry_point"):
        monkeypatch.setitem(gymnasium.registry, env.id, env)
    assert small("DQN", getattr(env, "id", env), **settings)._envs.any_thread == free


class Mixed(gymnasium.Env):
    """Every part of its observation, its mask and its reward follow from the last action."""

    observation_space = spaces.Dict(
        {
            "bytes": spaces.Box(0, 255, (3,), np.uint8),
            "kind": spaces.Discrete(9),
            "wide": spaces.Box(-9, 9, (2,), np.float64),
        }
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def observe(self, n):
        self.n = n
        return {"bytes": np.uint8([n, 255, 128]), "kind": n, "wide": np.float64([n, -n])}

    def action_masks(self):
        return [1, 1, self.n % 2, 1, 1]

    def reset(self, seed=None, options=None):
        return self.observe(0), {}

    def step(self, action):
        assert self.action_masks()[2 + action[1]]
        n = 3 * action[0] + action[1]
        return self.observe(n), float(n), n == 5, False, {}


@pytest.mark.slow
def test_bytes_floats_categories_and_masks_cross_whole(way):
    agent = small("DQN", Mixed, num_envs=3, subprocess=way == "XLA bridge", **XLA)
    with agent:
        train(agent, 120)
    drawn = replayed(agent)
    n, after = drawn.action, drawn.next_observation
    assert set(n) == set(range(6))
    np.testing.assert_equal([drawn.reward, after["kind"], after["bytes"][:, 0]], [n] * 3)
    assert (after["bytes"][:, 1:] == [255, 128]).all()
    assert (after["wide"] == np.stack([n, -n], axis=1)).all()
    assert (after["action_mask"][:, 2] == n % 2).all()


def test_an_unknown_version_of_the_interface_is_not_used(monkeypatch):
    monkeypatch.setattr(bridge, "_KNOWN_VERSIONS", set())
    assert not bridge._register()


class Paced(gymnasium.Wrapper):
    """Calls `pause` at each step, and puts its action in `info`."""

    def __init__(self, pause):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=7))
        self._pause = pause

    def step(self, action):
        self._pause()
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(action)}


class WithCost(tfl.DQN):
    def build(self):
        super().build()
        self.add_info_column("cost")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"memory": "gru", "memory_inputs": ["action", "reward"]}])
def test_updates_beside_a_step_give_the_same_run_even_if_the_step_holds_them_up(
    settings, monkeypatch
):
    if not bridge.available():
        pytest.skip("there is no bridge")
    signals, answer = [], relay.Relay._answer

    def noted(self, given):
        result = answer(self, given)
        signals.append(result is self._under_way)
        return result

    def run(worth, uses_agent):
        monkeypatch.setattr(relay, "_WORTH_OVERLAPPING", worth)
        signals.clear()
        env = functools.partial(Paced, lambda: uses_agent and agent.steps)
        agent = small("DQN", env, WithCost, **XLA, **settings)
        train(agent, 80, steps_per_epoch=20)
        programs = agent._learner.programs.traced
        return whole_state(agent), any(signals), "finish" in programs

    monkeypatch.setattr(relay.Relay, "_answer", noted)
    serial, beside, held_up = run(10.0, False), run(1e-9, False), run(1e-9, True)
    assert [x[1:] for x in (serial, beside, held_up)] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    np.testing.assert_equal(serial[0], beside[0])
    np.testing.assert_equal(serial[0], held_up[0])


@pytest.mark.slow
def test_a_bad_value_beside_the_updates_is_named_and_never_stored(monkeypatch):
    monkeypatch.setattr(relay, "_WORTH_OVERLAPPING", 1e-9)
    rig = Rig("DQN")
    stored = len(rig.agent.experience.buffer)
    with pytest.raises(tfl.Error, match=r"Env 1, step \d+: reward"):
        rig.train(100, at_call(4, lambda: {"reward": np.nan}))
    assert len(rig.agent.experience.buffer) == stored
    rig.train(40, None)
    assert all(np.isfinite(x).all() for x in (*rig.agent.get_weights(), replayed(rig.agent).reward))


@pytest.mark.slow
def test_overlap_leaves_out_only_the_newest_rollout_and_makes_as_many_updates():
    if not bridge.available():
        pytest.skip("there is no bridge")

    class Rows(tfl.DQN):
        def train_step(self, batch, key):
            stored = 2 * self.experience.buffer.span()[1]
            return super().train_step(batch, key) | {"unseen": self.step_count - stored}

    agent = small("DQN", kind=Rows, **XLA)
    assert (train(agent, 40)["unseen"], agent.updates) == ([4], 7)
    agent.restart(overlap=False)
    assert (train(agent, 40)["unseen"], agent.updates) == ([0], 7)


@pytest.fixture
def restarts(monkeypatch):
    """For each start of a program, whether it has to catch up. A busy machine causes none."""
    found, serve = [], relay.Relay._serve

    def counted(self, program):
        found.append(self.has_stepped)
        return serve(self, program)

    monkeypatch.setattr(relay.Relay, "_serve", counted)
    monkeypatch.setattr(relay, "_WAIT_SECONDS", 1.0)
    monkeypatch.setattr(relay, "_PATIENCE", 10_000)
    return found


def test_one_slow_step_makes_the_program_catch_up_once(rig, restarts):
    rig.train(200, at_call(3, lambda: time.sleep(1.2)))
    assert sum(restarts) <= 1


def test_an_env_that_uses_another_agent_holds_up_no_program(rig, restarts):
    opponent = small("DQN")
    opponent.act(np.zeros(4))
    rig.train(40, lambda _: opponent.act(np.zeros(4)) and None)
    assert not any(restarts)
