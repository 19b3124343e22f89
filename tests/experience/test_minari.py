"""Reading untidy Minari datasets, and writing without leaving a mess."""

from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.logs import SPACES, walk

pytestmark = pytest.mark.filterwarnings("ignore:.*is (set to )?None")
BOX, TWO = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
SEEN, WORDS = np.float32([[0], [0.5], [1]]), ["go", "on", "up"]


@pytest.fixture(autouse=True)
def root(in_scratch_folder, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    return Path("minari")


def foreign(observation_space=BOX, observations=SEEN, action_space=TWO, actions=(0, 1), **infos):
    episode = minari.data_collector.EpisodeBuffer(
        observations=observations,
        actions=actions if isinstance(actions, dict) else np.array(actions),
        rewards=np.ones(2),
        terminations=np.array([False, True]),
        truncations=np.zeros(2, bool),
        infos=infos,
    )
    minari.create_dataset_from_buffers(
        "other-v0", [episode], observation_space=observation_space, action_space=action_space
    )
    return "other-v0"


def log(**changes):
    return tfl.Dataset.from_arrays(**walk() | SPACES | changes)


@pytest.mark.parametrize(
    ("space", "values", "keys"),
    [
        (spaces.Dict(x=BOX, mission=spaces.Text(9)), {"x": SEEN, "mission": WORDS}, ["x"]),
        (spaces.Tuple([spaces.Text(9), BOX]), (WORDS, SEEN), [1]),
        (
            spaces.Dict(a=spaces.Dict(x=BOX, mission=spaces.Text(9))),
            {"a": {"x": SEEN, "mission": WORDS}},
            [("a", "x")],
        ),
    ],
)
def test_observation_keys_leave_out_text(space, values, keys):
    name = foreign(space, values)
    with pytest.raises(tfl.errors.DataError) as refusal:
        tfl.Dataset.from_minari(name)
    assert f"observation_keys={keys}" in str(refusal.value)
    steps = tfl.Dataset.from_minari(name, observation_keys=keys)
    assert spaces.flatdim(steps.observation_space) == 1
    (field,) = steps.task().inputs
    assert field.find(steps.next_observations).tolist() == [[0.5], [1]]
    with pytest.raises(tfl.errors.SettingsError, match="observation_keys has 'y'"):
        tfl.Dataset.from_minari(name, observation_keys="y")


@pytest.mark.parametrize("masks", [[[1, 0]] * 3, [[1, 1], [0, 0], [1, 1]], [[1, 1]] * 2])
def test_masks_that_the_log_did_not_obey_can_be_left_out(masks):
    name = foreign(action_mask=np.int8(masks))
    with pytest.raises(tfl.errors.DataError, match="masked=False"):
        tfl.Dataset.from_minari(name)
    steps = tfl.Dataset.from_minari(name, masked=False)
    assert (steps.actions.tolist(), steps.action_masks) == ([0, 1], None)


def test_a_mask_in_the_observation_can_be_left_out_too():
    space = spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(2))
    name = foreign(space, {"x": SEEN, "action_mask": np.int8([[1, 0]] * 3)})
    with pytest.raises(tfl.errors.DataError, match="masked=False"):
        tfl.Dataset.from_minari(name, observation_keys=["x"])
    assert list(tfl.Dataset.from_minari(name, masked=False).observations) == ["x"]


@pytest.mark.parametrize("nested", [False, True])
def test_actions_can_be_clipped_as_the_env_did(nested):
    space, sent = BOX, np.float32([[0.5], [-3]])
    if nested:
        space, sent = spaces.Dict(gear=TWO, push=BOX), {"gear": np.array([0, 1]), "push": sent}
    name = foreign(action_space=space, actions=sent)
    with pytest.raises(tfl.errors.DataError, match="Row 1.*clip_actions=True"):
        tfl.Dataset.from_minari(name)
    actions = tfl.Dataset.from_minari(name, clip_actions=True).actions
    assert (actions["push"] if nested else actions).tolist() == [[0.5], [-1]]


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("shop/rule", {}, "ends in a version"),
        ("../rule-v0", {}, "ends in a version"),
        ("shop/data/rule-v0", {}, "not called 'data'"),
        (None, {}, "ends in a version"),
        ("shop/first-v0", {}, "exists"),
        ("shop/first-v0/inner-v0", {}, "exists"),
        ("shop/rule-v0", {"auther": "me"}, "no 'auther'"),
        ("new/deep/rule-v0", {"algorithm_name": 3}, "cannot store"),
        ("shop/rule-v0", {"data_format": "csv"}, "cannot store"),
    ],
)
def test_a_refused_write_leaves_nothing_behind(root, name, metadata, message):
    log().to_minari("shop/first-v0")
    before = sorted(Path().rglob("*"))
    with pytest.raises(tfl.Error, match=message):
        log().to_minari(name, **metadata)
    assert sorted(Path().rglob("*")) == before
    assert list(minari.list_local_datasets()) == ["shop/first-v0"]


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError(28, "No space left"), tfl.errors.StorageError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_a_failed_write_leaves_nothing_behind(root, monkeypatch, error, raised):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("h5py.Group.create_dataset", fail)
    with pytest.raises(raised):
        log().to_minari("shop/rule-v0")
    assert not list(root.iterdir())


def test_the_secrets_of_an_env_are_not_stored(root):
    env = gymnasium.make("CartPole-v1").unwrapped
    env.spec.kwargs |= {"api_key": "hunter2", "region": "north"}
    stored = log().to_minari("shop/rule-v0", env=env, eval_env=env.spec)
    assert stored.env_spec.kwargs == {"region": "north"}
    assert not any(b"hunter2" in x.read_bytes() for x in root.rglob("*") if x.is_file())
    assert env.spec.kwargs["api_key"] == "hunter2"


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_large_observations_are_stored_unrounded(dtype):
    seen = {k: x.astype(dtype) + 17 * 10**8 for k, x in walk().items() if "observations" in k}
    wide = log(**seen, observation_space=spaces.Box(0, 2 * 10**9, (2,), dtype))
    wide.to_minari("wide-v0")
    for copy in (tfl.Dataset.from_minari("wide-v0"), tfl.Dataset.load(wide.save("wide.npz"))):
        np.testing.assert_array_equal(copy.observations, seen["observations"], strict=True)
