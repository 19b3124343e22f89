"""Messy logs read as clean ones do, and faulty ones are refused by row and field."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, whole_state
from tests.helpers.logs import SPACES, walk
from tfagents_lite.experience.transitions import Transitions


def fingerprint(columns):
    return Transitions(tfl.Dataset.from_arrays(**columns, **SPACES)).fingerprint


@pytest.mark.parametrize(
    "dress",
    [
        np.ndarray.tolist,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(object),
        lambda x: x.astype(str),
        lambda x: x.reshape(len(x), -1),
        lambda x: pd.DataFrame(x, index=np.arange(len(x))[::-1]),
        lambda x: pd.Series(list(x), index=np.arange(len(x))[::-1]),
        lambda x: pd.DataFrame(x).convert_dtypes(),
        lambda x: tuple(x),
        iter,
    ],
)
def test_any_form_of_column_reads_the_same(dress):
    assert fingerprint({name: dress(x) for name, x in walk().items()}) == fingerprint(walk())


def test_dicts_read_the_same_by_row_by_column_and_as_a_table():
    clean, box = walk(), spaces.Box(0, 99, ())
    task = SPACES | {"observation_space": spaces.Dict(a=box, b=box)}
    found = set()
    for dress in (dict, pd.DataFrame, lambda x: pd.DataFrame(x).to_dict("records")):
        both = {
            name: dress({"b": clean[name][:, 1], "a": clean[name][:, 0]})
            for name in ("observations", "next_observations")
        }
        found.add(Transitions(tfl.Dataset.from_arrays(**clean | both, **task)).fingerprint)
    assert len(found) == 1


@pytest.mark.parametrize("names", [["a", "b"], ["next_a", "next_b"]])
def test_the_next_table_may_have_another_order_or_other_names(names):
    after = pd.DataFrame(walk()["next_observations"], columns=names)
    tables = {
        "observations": pd.DataFrame(walk()["observations"], columns=["a", "b"]),
        "next_observations": after[["b", "a"]] if "a" in names else after,
    }
    assert fingerprint(walk() | tables) == fingerprint(walk())


def changed(name, value):
    columns = walk()
    columns[name] = columns[name].tolist()
    columns[name][7] = value
    return columns


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (walk() | {"actions": np.zeros(11)}, "actions has 11 rows, but rewards has 12.*row 11"),
        (changed("rewards", np.nan), "Row 7: rewards is nan"),
        (changed("rewards", None), "Row 7: rewards is"),
        (changed("rewards", "n/a"), "Row 7: rewards is 'n/a'"),
        (changed("observations", [0, np.inf]), r"Row 7: observations\[1\] is inf"),
        (changed("next_observations", [0, 1e39]), r"Row 7: next_observations\[1\] is 1e.39"),
        (changed("observations", [0]), r"Row 7: observations has shape \(1,\)"),
        (changed("actions", 2), "Row 7: actions is 2, which is not in the action space"),
        (changed("actions", 0.5), "Row 7: actions is 0.5"),
        (changed("terminated", 2), "Row 7: terminated is 2"),
        (walk() | {"rewards": 1.0}, "rewards must have a row for each step"),
        ({name: [] for name in walk()}, "at least one step"),
    ],
)
def test_a_fault_is_named_by_row_and_field(columns, message):
    with pytest.raises(tfl.errors.DataError, match=message):
        tfl.Dataset.from_arrays(**columns, **SPACES)


def test_an_action_that_its_mask_forbids_is_named():
    masks = np.ones((12, 2))
    masks[7, walk()["actions"][7]] = 0
    with pytest.raises(tfl.errors.DataError, match="Row 7: actions is 1.*action_mask forbids"):
        tfl.Dataset.from_arrays(**walk(), action_masks=masks, **SPACES)


def test_a_refused_dataset_leaves_the_agent_as_it_was():
    agent = small("DQN", normalize_observations=True, **SPACES)
    before, faulty = whole_state(agent), tfl.Dataset.from_arrays(**changed("actions", 5))
    for learn in (agent.remember, lambda x: agent.imitate(x, 1), lambda x: agent.fit_offline(x, 1)):
        with pytest.raises(tfl.errors.DataError, match="Row 7: actions"):
            learn(faulty)
    np.testing.assert_equal(whole_state(agent), before)


def test_an_episode_with_a_gap_is_not_whole():
    log = tfl.Dataset.from_arrays(**{name: np.delete(x, 5, 0) for name, x in walk().items()})
    assert log.starts.tolist() == [0, 4, 5, 7]
    assert log.episodes == [slice(0, 4), slice(7, 11)]
    assert log.returns(0.5).tolist() == [1.375, 8 + 4.5 + 2.5 + 1.375]


def test_joining_two_logs_never_joins_their_episodes():
    first, second = ({k: x[rows] for k, x in walk().items()} for rows in (slice(2), slice(2, 4)))
    joined = tfl.Dataset.from_arrays(**first) + tfl.Dataset.from_arrays(**second)
    assert (len(joined), joined.starts.tolist()) == (4, [0, 2])
    assert not first["truncated"].any()


def test_a_million_steps_take_little_more_memory_than_their_own():
    seen, flags = np.ones((10**6, 16), np.float32), np.zeros(10**6, bool)
    actions, task = (
        np.zeros(10**6, np.int8),
        SPACES | {"observation_space": spaces.Box(0, 1, (16,))},
    )
    tracemalloc.start()
    try:
        tfl.Dataset.from_arrays(seen, actions, seen[:, 0], seen, flags, flags, **task)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < seen.nbytes / 2
