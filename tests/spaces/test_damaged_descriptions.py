import functools
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from tfagents_lite.errors import FormatError
from tfagents_lite.spaces.task import Task

BOX = {"type": "Box", "shape": [2], "dtype": "float32", "low": 0, "high": 1}
CHOICE = {"type": "Discrete", "n": 2, "start": 0}
CHOICES = {"type": "MultiDiscrete", "nvec": [2, 3], "start": [0, 0], "dtype": "int64"}
TASK = {"observation_space": BOX, "action_space": CHOICE, "masked": False, "frame_stack": 1}


def lacking_each_key(whole):
    return [{key: value for key, value in whole.items() if key != lost} for lost in whole]


BAD_SPACES = [
    None,
    "Box",
    {"type": "Text"},
    *(part for whole in (BOX, CHOICE, CHOICES) for part in lacking_each_key(whole)),
    *(BOX | {"shape": x} for x in ([20000, 20000], [-1], [2.5], "4", 4, [2] * 999, [0, 10**12])),
    *(BOX | {"dtype": x} for x in ("V1000000000", "object", "(9999,9999)f8", None, "nonsense")),
    *(BOX | {"low": x} for x in (2, "low", None, [0, 0, 0], {}, 10**400)),
    *(CHOICE | {"n": x} for x in (10**9, 0, "2", 2.5)),
    *(CHOICE | {"start": x} for x in (10**30, "0", None)),
    *(CHOICES | {"nvec": x} for x in ([2**24] * 2, [2.5, 3], [[2], [2, 3]], [2], [])),
    {"type": "MultiBinary", "shape": [10**8]},
    {"type": "Dict", "spaces": [[[], BOX]]},
    {"type": "Dict", "spaces": {"a": BOX}},
    {"type": "Tuple", "spaces": []},
    {"type": "Tuple", "spaces": [BOX | {"shape": [10**6]}] * 1000},
    functools.reduce(lambda part, _: {"type": "Tuple", "spaces": [part]}, range(5000), BOX),
]
BAD_TASKS = [
    None,
    [],
    *lacking_each_key(TASK),
    *(TASK | {"frame_stack": x} for x in (0, -1, 10**9, 2.0, "4", None)),
    TASK | {"frame_stack": 9999, "observation_space": BOX | {"shape": [500, 500]}},
    TASK | {"frame_stack": 9999, "observation_space": CHOICE | {"n": 10**6}},
    TASK | {"masked": "no"},
    TASK | {"masked": True, "action_space": BOX},
    *(TASK | {role: x} for role in ("observation_space", "action_space") for x in BAD_SPACES),
]


def test_a_damaged_description_is_a_format_error_and_takes_little_memory():
    tracemalloc.start()
    try:
        for description in BAD_TASKS:
            with pytest.raises(FormatError, match="stored spaces are damaged"):
                Task.rebuild(description)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_large_but_real_spaces_are_rebuilt():
    camera = spaces.Box(0, 255, (720, 1280, 3), np.uint8)
    task = Task(
        spaces.Dict(camera=camera, item=spaces.Discrete(10**6)), spaces.Discrete(10**5), True, 4
    )
    assert Task.rebuild(task.describe()).env_space == task.env_space
