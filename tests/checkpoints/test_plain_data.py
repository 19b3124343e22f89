import collections
import datetime
import json
import math
import zoneinfo
from pathlib import Path

import keras
import numpy as np
import pytest

from tfagents_lite.checkpoints.settings import decode_settings, encode_settings, readable
from tfagents_lite.envs.secrets import Unsaved


def stored(**settings):
    return json.loads(json.dumps(encode_settings(settings, {}), allow_nan=False))


@pytest.mark.parametrize(
    "value",
    [
        Path("data/prices.csv"),
        datetime.date(2020, 1, 1),
        datetime.time(9, 30),
        datetime.datetime(2020, 1, 1, 9, 30, tzinfo=datetime.UTC),
        datetime.timedelta(days=1, microseconds=2),
        [math.inf, -math.inf, math.nan, "inf"],
        np.array([1.0, math.inf], np.float32),
        {(0, 1): {2}, 3: frozenset("a")},
        {"$path": "only text"},
        b"\xff\x00",
        range(1, 9, 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_comes_back_from_strict_json_as_it_went_in(value):
    encoded = stored(env_kwargs={"x": value})
    assert repr(decode_settings(encoded, {})["env_kwargs"]["x"]) == repr(value)
    json.dumps(readable(encoded), allow_nan=False)


@pytest.mark.parametrize(
    "value",
    [
        len,
        [1, object()],
        np.datetime64("2020-01-01T00:00:00", "ns"),
        collections.namedtuple("Point", "x")(1),
        datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_kwarg_that_cannot_be_stored_is_marked_alone(value):
    encoded = stored(env_kwargs={"pay": -5.0, "odd": value})
    kwargs = decode_settings(encoded, {})["env_kwargs"]
    assert kwargs["pay"] == -5.0
    assert isinstance(kwargs["odd"], Unsaved)
    assert stored(env_kwargs=kwargs) == encoded
    assert readable(encoded) == {"env_kwargs": {"pay": -5.0, "odd": "<custom>"}}


def test_released_forms_still_read():
    old = json.loads('{"env_kwargs": {"$unsaved": "why"}, "limit": Infinity}')
    assert decode_settings(old, {}) == {"env_kwargs": {"*": Unsaved("why")}, "limit": math.inf}


def test_a_keras_config_with_infinity_is_strict_json_too():
    encoded = stored(layer=keras.layers.ReLU(max_value=math.inf))
    assert decode_settings(encoded, {})["layer"].max_value == math.inf
