"""A change to any setting of any agent alters what it does, or is refused."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import ALL, actions_for, same_weights, small, train, whole_state
from tests.helpers.envs import Ledger
from tests.helpers.goals import March
from tfagents_lite.settings import Kind

pytestmark = pytest.mark.slow

# Under these, every other setting has something to act on.
BASE = {
    "exact_resume": True,
    "run_eagerly": True,
    "prioritized": True,
    "warmup_steps": 4,
    "target_update_steps": 4,
    "epsilon": 0.0,
    "learning_rate": 0.05,
    "fitness": "raw",
    "policy_delay": 1,
    "normalize_rewards": False,
    "hidden_units": (4,),
}
OTHER = {
    "activation": "elu",
    "actor": lambda: keras.layers.Dense(1),
    "actor_units": (3,),
    "anchor_weight": 50.0,
    "atoms": 7,
    "baseline_rate": 0.9,
    "batch_size": 2,
    "burn_in": 0,
    "center_binary": lambda old: not old,
    "central_critic": True,
    "clip_range": 0.0,
    "clip_rewards": True,
    "competitive": True,
    "critic": lambda: keras.layers.Dense(1),
    "critic_learning_rate": 0.5,
    "curiosity": True,
    "device": "cpu:1",
    "double": False,
    "drift_share": 0.99,
    "dueling": True,
    "encoder": lambda: keras.layers.Dense(3),
    "entropy_weight": 1.0,
    "env_kwargs": {"scale": 3.0},
    "env_thread": "any",
    "epsilon": 1.0,
    "exact_resume": False,
    "expectile": 0.5,
    "fine_control": False,
    "fitness": "ranks",
    "frame_stack": 3,
    "gae_lambda": 0.1,
    "gamma": 0.3,
    "greed": 1000.0,
    "hidden_units": (5,),
    "importance_exponent": 1.0,
    "initial_stddev": 0.1,
    "input_gain": 7.0,
    "input_scale": 0.1,
    "jit_compile": True,
    "learn_temperature": False,
    "learning_rate": 0.5,
    "longest_repeat": 7,
    "loss": "huber",
    "max_episode_steps": 1,
    "max_gradient_norm": 1e-6,
    "max_sigma_change": 0.0,
    "max_staleness": 1,
    "max_value": 9.0,
    "mean_episodes": 3,
    "memory": "lstm",
    "memory_inputs": ["action"],
    "memory_units": 2,
    "min_sigma": 0.6,
    "mirrored": False,
    "n_step": 3,
    "noise": "gaussian",
    "noise_scale": 0.0,
    "noise_theta": 0.9,
    "normalization": "layer",
    "normalize_advantages": lambda old: not old,
    "normalize_observations": lambda old: not old,
    "normalize_rewards": True,
    "num_envs": 3,
    "observation_keys": ["a"],
    "optimizer": "sgd",
    "passes": 3,
    "policy_delay": 3,
    "population_size": 6,
    "prioritized": False,
    "priority_exponent": 0.0,
    "q_network": lambda: keras.layers.Dense(2),
    "replay_capacity": 4,
    "reset_options": {"age": 0.25},
    "rollout_length": 6,
    "run_eagerly": False,
    "seed": 5,
    "sequence_length": 1,
    "shared_trunk": True,
    "sigma": 2.0,
    "sigma_learning_rate": 0.0,
    "subprocess": True,
    "target_entropy": 50.0,
    "target_kl": 1e-12,
    "target_network": False,
    "target_noise": 0.0,
    "target_noise_clip": 0.0,
    "target_update_steps": 1000,
    "tau": 0.5,
    "temperature": 3.0,
    "unit_free": False,
    "unit_norm": lambda old: not old,
    "updates_per_rollout": 2,
    "value_weight": 0.0,
    "warmup_steps": 1000,
    "worker_timeout": 7.0,
    "workers": 2,
    "wrappers": ["TimeLimit(max_episode_steps=1)"],
}
# These show only beside another setting, which both sides of the comparison get.
BESIDE = {
    "env_thread": {"run_eagerly": False, "jit_compile": True},
    "epsilon": {"greed": 1000.0},
    "jit_compile": {"run_eagerly": False},
    "max_staleness": {"workers": 1},
    "worker_timeout": {"workers": 1},
    "longest_repeat": {"epsilon": 1.0, "rollout_length": 12, "updates_per_rollout": 8},
    "drift_share": {"rollout_length": 8},
    "double": {"target_update_steps": 1000, "learning_rate": 2.0, "updates_per_rollout": 3},
}
# These act only on a log or on goals.
APART = {"cloning_steps": 0, "conservatism": 9.0, "hindsight": 2, "shrinkage": 500.0}
LATER_STEPS = ("gamma", "hindsight", "n_step", "tau")
WITH_MEMORY = ("burn_in", "memory_inputs", "memory_units", "sequence_length")


class Reached(BaseException):
    """Training got as far as something too slow to run for every agent."""


@pytest.fixture
def shortcuts(monkeypatch):
    """Stop at tracing, at a child process or at Ray, and tell what was asked of it."""

    trace = tf.function

    def traced(*_, **__):
        raise Reached("traced")

    def compiled(*arguments, jit_compile=None, **options):
        if jit_compile:
            raise Reached("compiled")
        return trace(*arguments, **options)

    def relay(self, work, given, size, period, in_xla, any_thread, *_):
        raise Reached("on any thread" if any_thread else "on the caller's")

    def process(*_, **__):
        raise Reached("a child process")

    def workers(*arguments):
        (settings,) = (x.settings for x in arguments if isinstance(x, tfl.experience.Experience))
        stale = getattr(settings, "max_staleness", None)
        raise Reached("workers", settings.workers, settings.worker_timeout, stale)

    def apply(setting):
        if setting == "env_thread":
            monkeypatch.setattr("tfagents_lite.running.relay.Relay.__init__", relay)
        if setting == "subprocess":
            monkeypatch.setattr("subprocess.Popen", process)
        monkeypatch.setattr("tfagents_lite.running.workers.RemoteLoop", workers)
        monkeypatch.setattr("tfagents_lite.running.workers.RemotePopulation", workers)
        if setting in ("jit_compile", "run_eagerly"):
            monkeypatch.setattr(tf, "function", traced if setting == "run_eagerly" else compiled)

    return apply


def conduct(agent):
    """What the agent does in a few more steps."""
    Ledger.stepped.clear()
    try:
        train(agent, 8)
        if isinstance(agent, tfl.PGPE):  # Its baseline shows in the next generation.
            train(agent, agent.steps // agent.updates)
    except Reached as reached:
        return reached.args
    return {
        "weights": [weight.tobytes() for weight in agent.get_weights()],
        "counts": (agent.steps, agent.updates),
        "steps taken in envs": len(Ledger.stepped),
        "envs": len(set(map(id, Ledger.stepped))),
        "device": agent.policy.weights[-1].value.device,
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def checkpoint(name, memory=None):
        fields = getattr(tfl, name).Settings.model_fields
        # A Gaussian, since it has more settings to act on than a categorical policy.
        actions = actions_for("SAC" if name in ("A2C", "PPO", "PGPE") else name)
        env = functools.partial(Ledger, actions)
        short = {"sequence_length": 2} if memory and name != "PGPE" else {}
        short |= {"activation": "relu"} if name == "DQN" else {}
        agent = small(
            name, env, memory=memory, **short, **{k: v for k, v in BASE.items() if k in fields}
        )
        train(agent, 16)
        path = agent.save(tmp_path_factory.mktemp(name) / "agent.tfl")
        return path, env, conduct(tfl.load(path, env))

    return checkpoint


def assert_matters_with_memory(checkpoint, kind, setting):
    path, env, usual = checkpoint
    load = functools.partial(tfl.load, path, env, **{setting: OTHER[setting]})
    if kind.declared_kind(setting) == Kind.FREE:
        assert conduct(load()) != usual, setting
    else:
        with pytest.raises(tfl.Error, match=f"{setting} cannot change.*new agent"):
            load()


def assert_matters_apart(name, setting, path):
    env = functools.partial(March, actions_for(name))
    first, log = (
        small(name, env, run_eagerly=True, normalize_observations=True),
        tfl.record(None, env, 2, 0),
    )
    if setting == "cloning_steps":
        first.imitate(log, 1, verbose=0)
    agents = first, tfl.load(first.save(path), env, **{setting: APART[setting]})
    for agent in agents:
        offline = setting in ("conservatism", "shrinkage")
        agent.fit_offline(log, 2, verbose=0) if offline else train(agent, 24)
    assert not same_weights(*agents), setting


@pytest.mark.filterwarnings("ignore:The saved episodes")
@pytest.mark.parametrize("name", ALL)
def test_a_change_alters_what_the_agent_does_or_is_refused(name, trained, shortcuts, monkeypatch):
    path, env, usual = trained(name)
    kind, inert = getattr(tfl, name).Settings, []
    assert conduct(tfl.load(path, env)) == usual
    untouched = tfl.load(path, env)
    state, stored = whole_state(untouched), path.read_bytes()
    for index, setting in enumerate([*kind.model_fields, "seed"]):
        if name == "Bandit" and setting in LATER_STEPS:
            with pytest.raises(tfl.Error, match=f"takes no {setting}"):
                untouched.configure(**{setting: (OTHER | APART)[setting]})
            continue
        if setting in ("averaging", "barrier_weight"):  # They are tested in games.
            continue
        if setting == "cost_limit":  # It needs an env with a cost, and is tested in one.
            continue
        if setting == "overlap":  # It acts only through the bridge, and is tested with that.
            continue
        if setting in WITH_MEMORY:
            assert_matters_with_memory(trained(name, "gru"), kind, setting)
            continue
        if setting in APART:
            assert kind.declared_kind(setting) == Kind.FREE
            assert_matters_apart(name, setting, path.with_name("apart.tfl"))
            continue
        declared = Kind.FREE if setting == "seed" else kind.declared_kind(setting)
        assert declared is not None, f"declare {setting} as Free, Converted or Fixed"
        value = OTHER[setting]
        if setting.startswith(("normalize", "unit_", "center_")) and callable(value):
            value = value(getattr(untouched.settings, setting))
        if declared == Kind.FIXED:
            for change in (untouched.configure, functools.partial(tfl.load, path)):
                with pytest.raises(tfl.Error, match=f"{setting} cannot change.*new agent"):
                    change(**{setting: value})
            continue
        beside = {k: x for k, x in BESIDE.get(setting, {}).items() if k in kind.model_fields}
        # Both ways in follow one path, so each setting takes one of them, in turn.
        if (index + ALL.index(name)) % 2:
            changed = tfl.load(path, env, **beside, **{setting: value}, **keeping(setting))
        else:
            changed = tfl.load(path, env, **beside)
            changed.configure(**{setting: value}, **keeping(setting))
        control = tfl.load(path, env, **beside) if beside else None
        shortcuts(setting)
        if conduct(changed) == (conduct(control) if control else usual):
            inert.append(setting)
        monkeypatch.undo()
        assert setting in {change["setting"] for change in changed.setting_changes}
    assert inert == []
    np.testing.assert_equal(whole_state(untouched), state)
    assert (path.read_bytes(), untouched.setting_changes) == (stored, [])


def keeping(setting):
    return {"replay": True} if setting in ("env_kwargs", "reset_options", "wrappers") else {}
