import csv
import functools
import json
import warnings
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from benchmarks.small_envs import Generator
from tests.helpers.agents import XLA, replayed, same_weights, small, small_settings, train
from tests.helpers.commands import JobsHere, run
from tests.helpers.envs import Counter
from tfagents_lite.callbacks import Evaluate, StopAtReturn
from tfagents_lite.errors import EnvError, SettingsError

pytestmark = pytest.mark.filterwarnings("ignore:.*cost_limit")
BOTH = pytest.mark.parametrize("name", ["PPO", "SAC"])


class Burner(Counter):
    """Five steps, each of which pays its action and costs its square."""

    def __init__(self, reward_unit=1.0, cost_unit=1.0):
        super().__init__(5, True, action_space=spaces.Box(0, 1, (1,)))
        self.reward_unit, self.cost_unit = reward_unit, cost_unit

    def step(self, action):
        seen, _, *flags, _ = super().step(action)
        burnt = float(action[0])
        return seen, burnt * self.reward_unit, *flags, {"cost": burnt**2 * self.cost_unit}


def limited(name, limit=1.0, env=Burner, **settings):
    return small(name, env, cost_limit=limit, exact_resume=True, **settings)


def burn(agent, amount):
    """Make PPO's best action `amount`, whatever it sees."""
    kernel, bias = agent.actor.weights[-2:]
    kernel.assign(np.zeros(kernel.shape))
    bias.assign([2 * amount - 1])


def scripted(agent, amounts, *callbacks):
    left = iter(amounts)
    script = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: burn(agent, next(left)))
    return train(agent, 8 * len(amounts), script, *callbacks, steps_per_epoch=8)


def card_of(path):
    return json.loads((path / "assets.extra" / "card.json").read_text())


@pytest.mark.slow
def test_ppos_export_earns_what_the_limit_allows_at_the_right_price():
    agent = tfl.PPO(Generator, seed=0, cost_limit=3)
    logs = train(agent, 150_000, Evaluate(every=5000, restore_best_weights=True))
    score = tfl.load_policy(agent.export("out")).evaluate(Generator, 1000, seed=0)
    assert score.mean_cost < 3.15 and score.mean_return > 0.9 * Generator.best
    assert np.mean(logs["train/cost_multiplier"][-30:]) == pytest.approx(0.7 / 0.2, rel=0.15)


@pytest.mark.slow
def test_sac_holds_the_best_action_to_the_limit_and_not_its_noisy_one():
    settings = {"target_entropy": 0.3, "hidden_units": (32, 32), "warmup_steps": 200}
    agent = tfl.SAC(Burner, seed=0, cost_limit=0.5, **settings)
    logs = train(agent, 12_000)
    assert np.mean(logs["train/greedy_cost"][-4:]) == pytest.approx(0.5, rel=0.1)
    assert np.mean(logs["train/cost"][-4:]) > 0.55
    assert logs["train/cost_multiplier"][-1] == pytest.approx(0.5 / 0.1**0.5, rel=0.1)
    assert agent.evaluate().mean_cost == pytest.approx(0.5, rel=0.2)


@BOTH
def test_units_change_no_action(name):
    plain = limited(name)
    scaled = limited(name, 2.0**-12, env_kwargs={"reward_unit": 2.0**9, "cost_unit": 2.0**-12})
    first, second = train(plain, 200), train(scaled, 200)
    assert plain.act([2]) == scaled.act([2])
    for tag, factor in {"cost": 2.0**-12, "cost_multiplier": 2.0**21}.items():
        assert second[f"train/{tag}"][0] == pytest.approx(
            first[f"train/{tag}"][0] * factor, abs=0, rel=1e-5
        )


@BOTH
@pytest.mark.parametrize("settings", [XLA, {"memory": "gru"}], ids=["xla", "memory"])
@pytest.mark.slow_after_first
def test_it_resumes_exactly_in_mid_episode(name, settings):
    agent = limited(name, **settings)
    train(agent, 64)
    loaded = tfl.load(agent.save("agent.tfl"), Burner)
    price = train(agent, 64)["train/cost_multiplier"]
    assert train(loaded, 64)["train/cost_multiplier"] == pytest.approx(price)
    assert same_weights(agent, loaded)


@BOTH
def test_another_limit_is_compiled_no_more_and_ends_as_a_new_agent_does(name, monkeypatch):
    agent, new = limited(name, 4.0), limited(name, 0.5, seed=3)
    train(agent, 64)
    logs = train(new, 200)
    monkeypatch.setattr(tfl.costs.CostLimit, "adapt", None)
    agent.restart(seed=3, cost_limit=0.5)
    assert train(agent, 200)["train/cost"] == pytest.approx(logs["train/cost"])
    assert same_weights(agent, new)
    agent.configure(cost_limit=None, replay=False)
    assert "train/cost" not in train(agent, 64)


def test_a_subclass_cannot_drop_its_parts_unnoticed():
    class Replacing(tfl.SAC):
        def build(self):
            super().build()
            self.experience = tfl.experience.Replay()

    with pytest.raises(tfl.Error, match="cost_control would have no effect"):
        limited("SAC", kind=Replacing)


def test_the_logged_cost_does_not_depend_on_how_a_run_is_cut_into_calls(monkeypatch):
    logs = []
    for seconds in (0, 1e9):
        monkeypatch.setattr("tfagents_lite.running.fit._SECONDS_PER_CALL", seconds)
        logs.append(train(limited("PPO"), 128)["train/cost"])
    assert logs[0] == pytest.approx(logs[1])


def test_the_multiplier_follows_the_greedy_episodes_alone():
    agent = limited("PPO", 2.0, learning_rate=0, initial_stddev=100.0)
    burn(agent, 0.5)
    logs = train(agent, 3000, steps_per_epoch=1000)
    assert logs["train/greedy_cost"] == pytest.approx([1.25] * 3)
    assert logs["train/cost"][-1] > 2.05
    assert logs["train/cost_multiplier"][-1] < logs["train/cost_multiplier"][0]
    agent.configure(cost_limit=0, num_envs=4)
    after = train(agent, 2000, steps_per_epoch=1000)["train/cost_multiplier"]
    assert logs["train/cost_multiplier"][-1] < after[0] < after[1]


def test_ppo_takes_no_policy_gradient_from_a_greedy_episode():
    agent = limited("PPO")
    agent.exploration.share = 1.0
    before = [np.array(x) for x in agent.actor.weights]
    train(agent, 40)
    np.testing.assert_equal([np.array(x) for x in agent.actor.weights], before)


def test_a_replay_sums_the_cost_over_the_steps_of_a_return():
    costly = lambda env: {"info": {"cost": 10.0**env.count}}  # noqa: E731
    agent = limited("SAC", env=lambda: Counter(3, True, spaces.Box(0, 1, (1,)), costly))
    train(agent, 24)
    sample = replayed(agent, n_step=2)
    pairs = zip(sample.observation["observation"][:, 0], sample.sums["cost"], strict=True)
    assert set(pairs) == {(0, 10 + 50), (1, 100 + 500), (2, 1000)}


def test_it_works_in_your_own_loop_and_with_a_log():
    env = Burner()
    spaces_of = {"observation_space": env.observation_space, "action_space": env.action_space}
    agent = small("SAC", cost_limit=1, learning_rate=0, **spaces_of)
    agent.remember(tfl.record(None, Burner, episodes=2, info_keys=["cost"]))
    for _ in range(30):
        seen, done = env.reset()[0], False
        while not done:
            action = agent.act(seen, deterministic=False)
            after, reward, done, _, info = env.step(action)
            agent.observe(seen, action, reward, after, done, False, info=info)
            seen = after
    assert agent.update()["train/greedy_cost"] == pytest.approx(1.25, rel=0.02)
    assert list(agent.experience.dataset().extras) == ["cost"]


def test_best_is_the_best_within_the_limit_and_keeps_its_cost():
    agent = limited("PPO", 1.25, learning_rate=0)
    with warnings.catch_warnings(action="error"):
        logs = scripted(agent, [1.0, 0.25, 0.5, 0.125, 0.75], Evaluate(episodes=2), StopAtReturn(3))
        with agent.using_best():
            assert card_of(agent.export("out"))["score"] == {"mean_return": 2.5, "mean_cost": 1.25}
    assert logs["eval/cost"] == [5, 0.3125, 1.25, 0.078125, 2.8125]
    assert tfl.load(agent.save("agent.tfl")).best.mean_cost == 1.25
    with pytest.warns(UserWarning, match="costs 2.81, which is over cost_limit=1.25.*using_best"):
        assert card_of(agent.export("out"))["score"]["mean_cost"] == 2.8125


def test_fit_and_export_say_so_if_no_evaluation_met_it():
    agent = limited("PPO", 0.1, learning_rate=0)
    with pytest.warns(UserWarning, match="No evaluation has shown.*cost_limit=0.1"):
        agent.export("out")
    with pytest.warns(UserWarning, match="No evaluation met cost_limit=0.1: the lowest.* 1.25"):
        scripted(agent, [1.0, 0.5, 0.75], Evaluate(episodes=2))
    with agent.using_best(), pytest.warns(UserWarning, match="costs 1.25.*Train for longer"):
        assert card_of(agent.export("out"))["score"]["mean_cost"] == 1.25
    with pytest.warns(UserWarning, match="last episodes cost .*over cost_limit=0.1"):
        train(agent, 200)


def test_fit_says_so_if_no_episode_has_ended():
    endless = lambda: Counter(10**6, trouble=lambda env: {"info": {"cost": 1}})  # noqa: E731
    with pytest.warns(UserWarning, match="cost_limit=1 has not acted yet"):
        train(limited("PPO", env=endless), 40)


@pytest.mark.parametrize(
    ("info", "mean_cost"),
    [
        (lambda env: {"cost": env.count}, 6),
        (lambda env: {"cost": True} if env.count == 2 else {}, 1),
        (lambda env: {"cost": "high"}, None),
        (lambda env: {}, None),
    ],
)
def test_any_policys_evaluation_has_the_cost(info, mean_cost):
    make = lambda: Counter(trouble=lambda env: {"info": info(env)})  # noqa: E731
    agent = small("DQN", make)
    assert agent.evaluate(episodes=23).mean_cost == mean_cost
    vector = gymnasium.vector.SyncVectorEnv([make] * 2)
    assert agent.evaluate(vector, episodes=3).mean_cost == mean_cost


def test_what_it_cannot_apply_to_is_refused_by_name():
    from pettingzoo.classic import tictactoe_v3

    with pytest.raises(EnvError, match="step 1: info has no 'cost', which cost_limit needs"):
        train(limited("PPO", env="CartPole-v1"), 8)
    log = tfl.record(None, Burner, episodes=2, info_keys=["cost"])
    free = lambda: Counter(action_space=Burner().action_space)  # noqa: E731
    for mistake in (
        lambda: train(limited("SAC", env="tf/Pendulum-v1"), 8),
        lambda: limited("PPO", 0, env=tictactoe_v3.env),
        lambda: limited("SAC", workers=2),
        lambda: limited("SAC").fit_offline(log, 1),
        lambda: limited("PPO", -1),
        lambda: small("DQN", cost_limit=1),
        lambda: train(limited("PPO"), 8, Evaluate(free)),
    ):
        with pytest.raises(SettingsError, match="cost_limit"):
            mistake()


class Tolled(Counter):
    """Costs 3 an episode, whatever is done."""

    def __init__(self, pay=1.0):
        super().__init__()
        self.pay = pay

    def step(self, action):
        seen, _, *flags, _ = super().step(action)
        return seen, self.pay, *flags, {"cost": 1.0}


@pytest.mark.slow
def test_compare_gives_the_costs_and_the_seeds_that_are_over():
    make = functools.partial(tfl.PPO, **small_settings("PPO"))
    candidates = {str(x): functools.partial(make, cost_limit=x) for x in (1, 3, None)}
    result = tfl.compare(candidates, Tolled, 32, [5], episodes=2, jobs=1, verbose=0)
    assert result.costs == {name: [3] for name in candidates}
    assert result.over_limit == {"1": [5], "3": [], "None": []}


@pytest.mark.slow
def test_a_sweep_ranks_what_is_over_its_limit_last(monkeypatch, capsys):
    monkeypatch.setattr("tfagents_lite.cli.sweeps.open_jobs", JobsHere)
    grid = ["--seeds=0", "--grid=cost_limit=1,3", "--grid=env_kwargs.pay=1,2", "--out=s"]
    quick = ["--steps=32", "--set=jit_compile=false", "--set=eval_episodes=1"]
    quick += ["--set=num_envs=1", "--set=rollout_length=32", "--set=batch_size=32"]
    assert run("sweep", "ppo", f"{__name__}:Tolled", *grid, *quick) == 0
    rows = list(csv.DictReader(Path("s/results.csv").read_text("utf-8-sig").splitlines()))
    assert [(x["settings"][:12], x["median"], x["mean cost"]) for x in rows] == [
        (f"cost_limit={limit}", score, "3.0") for limit in (3, 1) for score in ("6.0", "3.0")
    ]
    assert capsys.readouterr().out.count("1 of 1 runs are over cost_limit") == 2


@pytest.mark.slow
def test_the_command_line_reports_the_cost(capsys):
    env = f"{Path(__file__).parents[2] / 'benchmarks' / 'small_envs.py'}:Generator"
    given = [
        "ppo",
        env,
        "--steps",
        "2048",
        "--set",
        "jit_compile=false",
        "--set",
        "cost_limit=9.99",
    ]
    assert run("train", *given, "--eval-every", "2048", "--out", "run") == 0
    assert "on 100 fresh episodes. Its mean cost is" in capsys.readouterr().out
    assert "mean_cost" in json.loads(Path("run/result.json").read_text())
