from pathlib import Path

import pytest

from tfagents_lite.envs.secrets import (
    SECRET,
    TEXT,
    fill_in,
    is_secret,
    only_fills_gaps,
    redacted,
    without_secrets,
)


@pytest.mark.parametrize(
    "name",
    [
        "key",
        "api_key",
        "apiKey",
        "APIKEY",
        "X-Api-Key",
        "api_key2",
        "api_keys",
        "openai_key",
        "token",
        "hf_token",
        "accesstoken",
        "secret",
        "client_secret",
        "secret_access_key",
        "password",
        "dbPassword",
        "db_pass",
        "Authorization",
        "auth",
    ],
)
def test_text_under_a_secrets_name_is_a_secret(name):
    assert is_secret(name, "abc") and is_secret(name, [b"abc"])
    assert not is_secret(name, None) and not is_secret(name, "")


@pytest.mark.parametrize(
    "value",
    [
        "postgres://me:hunter2@db/shop",
        "redis://:hunter2@db:6379",
        "https://shop.example/v1?page=2&api_key=abc",
        "Server=db;Pwd=abc",
        '{"token": "abc"}',
        [("Header", "Bearer abc")],
        [{"password": 1234}],
    ],
)
def test_a_value_that_shows_a_secret_is_one_under_any_name(value):
    assert is_secret("source", value)


def test_harmless_arguments_are_kept():
    names = "observation_keys filter_keys monkey keyboard tokenizer sort_key stats_key key_file"
    arguments = dict.fromkeys([*names.split(), "tokens", "eos_token", "author"], "abc")
    arguments |= {"max_tokens": 5, "key": 3, "use_token": True, "has_password": False}
    arguments |= {"url": "http://db:80/@me?page=2", "remote": "ssh://git@host/shop"}
    assert without_secrets(arguments) == arguments


def test_only_a_users_env_or_wrapper_has_its_text_hidden():
    kwargs = {"size": 3, "map": "8x8", "db": {"file": Path("a"), "token": "abc", "port": 1}}
    hidden = {"size": 3, "map": TEXT, "db": {"file": TEXT, "token": SECRET, "port": 1}}
    assert redacted("env_kwargs", kwargs, None) == hidden
    assert redacted("env_kwargs", kwargs, "FrozenLake-v1") == without_secrets(kwargs) != kwargs
    wrappers = [{"wrapper": "shop:Fees", "plan": "gold"}, {"wrapper": "Filter", "keys": ["a"]}]
    assert redacted("wrappers", wrappers, "CartPole-v1") == [
        {"wrapper": "shop:Fees", "plan": TEXT},
        wrappers[1],
    ]


def test_a_nested_gap_is_filled_without_losing_its_neighbours():
    stored, given = {"size": 3, "db": {"port": 1, "token": SECRET}}, {"db": {"token": "abc"}}
    assert fill_in(stored, given) == {"size": 3, "db": {"port": 1, "token": "abc"}}
    assert only_fills_gaps(stored, given) and not only_fills_gaps(stored, given | {"size": 4})
