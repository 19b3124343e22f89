import json
from pathlib import Path

import gymnasium
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import Counter
from tests.helpers.manifests import as_released
from tfagents_lite.callbacks import TensorBoard

KWARGS = {"api_key": "hush1", "shop": "private1", "size": 7, "db": {"port": 1, "password": "hush2"}}
SECRETS = {"api_key": "hush1", "db": {"password": "hush2"}}


class Shop(Counter):
    def __init__(self, **arguments):
        super().__init__()
        self.arguments = arguments
        made.append(arguments)


class Fees(gymnasium.Wrapper):
    def __init__(self, env, url, plan):
        super().__init__(env)


made = []
FEES = [(Fees, {"url": "https://me:hush3@shop.example", "plan": "private2"})]


def content(path):
    files = [path] if Path(path).is_file() else filter(Path.is_file, Path(path).rglob("*"))
    return b"".join(Path(file).read_bytes() for file in files).decode("latin-1")


def test_secrets_are_stored_nowhere_and_other_text_only_in_checkpoints():
    options = {"token": "hush4", "branch": "private3"}
    agent = small("A2C", Shop, env_kwargs=KWARGS, wrappers=FEES, reset_options=options)
    agent.configure(env_kwargs=KWARGS | {"api_key": "hush5", "shop": "private4"})
    train(agent, 8, TensorBoard("log"))
    stored = content(agent.save("a.tfl")) + json.dumps(agent.get_config())
    shown = content("log") + content(agent.export("out")) + repr(agent.setting_changes)
    shown += repr(agent.settings) + str(agent.settings.wrappers)
    assert "hush" not in stored + shown and "private" not in shown
    assert "private4" in stored and "api_key" in content("log")
    with pytest.raises(tfl.Error, match=r"reset_options, 'token'.*'branch'"):
        tfl.load_policy("out").evaluate(Shop)
    with pytest.raises(tfl.Error, match=r"Fees, 'url' \(it is a secret\) could"):
        tfl.load("a.tfl", Shop, reset_options={"token": "hush4"})


def test_load_asks_for_secrets_by_name_and_goes_on_exactly_with_just_those():
    agent = small("DQN", Shop, env_kwargs=KWARGS, exact_resume=True)
    train(agent, 20)
    agent.save("a.tfl")
    with pytest.raises(tfl.Error, match=r"'api_key'.*'db\.password'"):
        tfl.load("a.tfl", Shop)
    loaded = tfl.load("a.tfl", Shop, env_kwargs=SECRETS)
    assert loaded.envs.get_attr("arguments")[0] == KWARGS and loaded.setting_changes == []
    train(agent, 8), train(loaded, 8)
    assert same_weights(agent, loaded)


def test_an_export_asks_for_text_by_name_and_keeps_the_numbers():
    policy = tfl.load_policy(small("A2C", Shop, env_kwargs=KWARGS).export("out"))
    with pytest.raises(tfl.Error, match="'shop'"):
        policy.evaluate(Shop, env_kwargs=SECRETS)
    policy.evaluate(Shop, 1, env_kwargs=SECRETS | {"shop": "private1"})
    assert made[-1] == KWARGS


def test_gymnasiums_own_env_keeps_its_text():
    agent = small("A2C", "FrozenLake-v1", env_kwargs={"map_name": "8x8"})
    assert agent.get_config(redacted=True)["env_kwargs"] == {"map_name": "8x8"}


def test_a_new_secret_reaches_the_envs_and_keeps_the_replay():
    agent = small("DQN", Shop, env_kwargs=KWARGS, exact_resume=True)
    train(agent, 20)
    agent.configure(env_kwargs=KWARGS | {"api_key": "other"})
    assert agent.envs.get_attr("arguments")[0]["api_key"] == "other"
    updates = agent.updates
    train(agent, 4)
    assert agent.updates > updates


def test_a_subclasss_own_secret_is_asked_for():
    class Mine(tfl.A2C):
        class Settings(tfl.A2C.Settings):
            tracker_token: str = ""

    assert "hush" not in content(small("A2C", kind=Mine, tracker_token="hush").save("a.tfl"))
    with pytest.raises(tfl.Error, match="secret tracker_token"):
        tfl.load("a.tfl", custom_objects={"Mine": Mine})
    assert not tfl.load("a.tfl", None, {"Mine": Mine}, tracker_token="hush").setting_changes


def test_an_older_checkpoints_secrets_are_used_but_not_written_again():
    small("A2C", Shop).save("a.tfl")
    change = {"step": 0, "setting": "env_kwargs", "before": {}, "after": KWARGS}
    as_released("a.tfl", {"env_kwargs": KWARGS}, setting_changes=[change])
    loaded = tfl.load("a.tfl", Shop)
    assert made[-1] == KWARGS and "hush" not in content(loaded.save("b.tfl"))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: tfl.A2C(Shop, env_kwargs="api_key=hush"),
        lambda: tfl.A2C(Shop, wrappers=[("Feez", {"token": "hush"})]),
        lambda: tfl.A2C("CartPole-v1", env_kwargs={"api_key": "hush"}),
        lambda: tfl.check_env(Shop, wrappers=[("Feez", {"token": "hush"})]),
        lambda: tfl.load_policy("http://me:hush@localhost/no-model"),
    ],
)
def test_an_error_shows_no_secret(mistake):
    with pytest.raises(tfl.Error) as caught:
        mistake()
    assert "hush" not in str(caught.value)
