import re
import subprocess
import sys

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from gymnax.environments.classic_control.cartpole import CartPole
from gymnax.wrappers.purerl import FlattenObservationWrapper, StickyActionWrapper
from jax.experimental import jax2tf

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, XLA, assert_resumes_exactly, small, train
from tfagents_lite.envs import jax_envs
from tfagents_lite.errors import EnvError

KEY = tf.constant([3, 4])


def test_ppo_learns_in_one_program_and_its_export_needs_no_jax(capsys):
    agent = tfl.PPO("GYMNAX/cartpole-v1", seed=0)
    agent.fit(40_000, verbose=2)
    assert (
        "on gymnax/CartPole-v1, seed 0, on CPU:0, stepping envs inside the XLA program"
        in "".join(capsys.readouterr())
    )
    assert agent.evaluate(episodes=20, seed=0).mean_return > 200
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["jax", "gymnax", "pgx"]))
import tfagents_lite as tfl
print(tfl.load_policy({str(agent.export("out"))!r}).evaluate("CartPole-v1", seed=0).mean_return)
print(tfl.load({str(agent.save("agent.tfl"))!r}).act([0, 0, 0.1, 0.5]))
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    score, action = said.stdout.split()
    assert float(score) > 200 and int(action) == agent.act([0, 0, 0.1, 0.5])


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("DQN", "gymnax/Catch-bsuite", XLA),
        ("SAC", "gymnax/Pendulum-v1", {}),
        ("PPO", "pgx/2048", XLA),
        ("A2C", "pgx/minatar-breakout", {"frame_stack": 2}),
        ("PGPE", "gymnax/CartPole-v1", {"num_envs": 4}),
    ],
)
def test_it_resumes_exactly(name, env, settings):
    assert_resumes_exactly(small(name, env, **settings), 40, 200)


def test_a_time_limit_truncates_and_keeps_the_last_observation():
    agent = small(
        "DQN", "gymnax/MountainCar-v0", env_kwargs={"max_steps_in_episode": 5}, num_envs=1
    )
    assert train(agent, 20)["train/length"] == [5]
    steps = agent.experience.buffer.steps(tf.range(20, dtype=tf.int64), tf.zeros(20, tf.int32))
    assert not steps.terminated.numpy().any()
    assert np.flatnonzero(steps.first).tolist() == [0, 5, 10, 15]
    before, after = (x["observation"].numpy() for x in (steps.observation, steps.next_observation))
    np.testing.assert_allclose(after[:, 0], before[:, 0] + after[:, 1], atol=1e-6)


def test_wrappers_and_params_take_effect():
    env, params = gymnax.make("CartPole-v1")
    stuck = tfl.envs.from_jax(StickyActionWrapper(env, 1.0), params.replace(force_mag=20.0))
    step = stuck.step(stuck.reset(KEY)[0], tf.constant([1]), KEY)[1]
    assert float(step.observation[0, 1]) == pytest.approx(-0.39, abs=0.06)
    flat = tfl.envs.from_jax(FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0]))
    assert train(small("DQN", flat), 40)["train/length"] == [9]


def test_other_params_make_another_task():
    env, params = gymnax.make("CartPole-v1")
    agent = small("DQN", tfl.envs.from_jax(env))
    train(agent, 20)
    agent.configure(tfl.envs.from_jax(env, params))
    assert len(agent.experience.buffer) == 20
    agent.configure(tfl.envs.from_jax(env, params.replace(max_steps_in_episode=3)))
    assert len(agent.experience.buffer) == 0
    assert train(agent, 20)["train/length"] == [3]


def test_each_env_and_each_key_draws_anew():
    env = tfl.envs.from_jax(gymnax.make("CartPole-v1")).batched(4)
    starts = np.concatenate([env.reset(KEY + [0, index])[1] for index in range(4)])
    assert len(np.unique(starts)) == starts.size


class Solving(CartPole):
    def get_obs(self, state, params=None, key=None):
        return jnp.linalg.solve(jnp.eye(4) * (2 + state.x), super().get_obs(state))


def test_lapack_is_refused_by_name():
    with pytest.raises(EnvError, match=r"CartPole-v1 calls lapack_sgetrf.*MJX"):
        tfl.envs.from_jax(Solving())


def test_a_jax_that_tensorflow_cannot_read_is_refused_by_name(monkeypatch):
    call = jax2tf.jax2tf.tfxla.call_module
    newer = lambda *x, **options: call(*x, **options | {"version": 99})  # noqa: E731
    monkeypatch.setattr(jax2tf.jax2tf.tfxla, "call_module", newer)
    with pytest.raises(EnvError, match=f"cannot run what JAX {jax.__version__} made.*older"):
        tfl.envs.from_jax(CartPole())


def test_a_step_that_differs_from_jaxs_own_is_refused(monkeypatch):
    monkeypatch.setattr(jax_envs.JaxEnvironment, "reset", shifted(jax_envs.JaxEnvironment.reset))
    with pytest.raises(EnvError, match="in TensorFlow, where JAX gives"):
        tfl.envs.from_jax(CartPole())
    with pytest.raises(EnvError, match="in TensorFlow, where JAX gives"):
        tfl.PPO("gymnax/CartPole-v1", env_kwargs={"gravity": 5.0})


def test_the_command_line_can_still_choose_its_threads_once_it_has_made_the_env():
    script = """
import tensorflow as tf
from tfagents_lite.envs.maker import EnvMaker
EnvMaker("gymnax/CartPole-v1").task(1), EnvMaker("pgx/tic_tac_toe").task(1)
tf.config.threading.set_intra_op_parallelism_threads(3)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def shifted(reset):
    return lambda self, key: reset(self, key + 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tfl.PPO("gymnax/CartPol-v1"), "Did you mean gymnax/CartPole-v1"),
        (lambda: tfl.PPO("pgx/ludo"), "pgx has no env 'ludo'. It has: 2048"),
        (lambda: tfl.PPO("pgx/2048", env_kwargs={"size": 3}), "takes no env_kwargs"),
        (lambda: tfl.PPO("gymnax/CartPole-v1", env_kwargs={"mass": 3}), "mass.*gravity"),
        (lambda: tfl.PPO("gymnax/CartPole-v1").recorder(), "cannot render"),
        (lambda: tfl.PPO("pgx/kuhn_poker", reset_options={"a": 1}), "reset_options cannot"),
        (lambda: tfl.PPO(CartPole()), "from_jax"),
        (lambda: tfl.envs.from_jax("CartPole-v1"), "an env of gymnax or of Pgx"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(EnvError, match=message):
        make()


def test_the_manuals_code_runs():
    page = (ROOT / "docs" / "jax-envs.md").read_text("utf-8")
    names = {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    assert names["agent"].steps >= 200_000


def test_check_env_and_compare_take_an_id():
    assert "PPO" in str(tfl.check_env("gymnax/Pendulum-v1"))
    found = tfl.compare({"a": tfl.A2C}, "gymnax/CartPole-v1", 64, seeds=2, jobs=1, verbose=0)
    assert len(found.scores["a"]) == 2
