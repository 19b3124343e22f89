"""Masks for a Dict action whose keys are not declared in sorted order."""

import functools

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import UNIT
from tests.helpers.graph import Graph
from tests.helpers.server import stand_in
from tfagents_lite.checkpoints import upgrade
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.running.evaluation import require_same_task
from tfagents_lite.spaces.task import Task

ORDER = spaces.Dict(machine=spaces.Discrete(3), job=spaces.Discrete(3))
SORTED = spaces.Dict(job=spaces.Discrete(3), machine=spaces.Discrete(3))
LEGAL, MASK = {"machine": 0, "job": 2}, {"machine": [1, 0, 0], "job": [0, 0, 1]}
FLAT = spaces.flatten(ORDER, LEGAL)
UNCLEAR = "unclear.*dict of masks"


class Shop(gymnasium.Env):
    observation_space = UNIT

    def __init__(self, action_space=ORDER, flat=False):
        self.action_space = action_space
        self.info = {"action_mask": spaces.flatten(action_space, LEGAL) if flat else MASK}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        assert action == LEGAL
        return np.zeros(1, np.float32), 1.0, False, True, self.info


@pytest.fixture(scope="module")
def agent():
    agent = small("A2C", Shop)
    train(agent, 16)
    return agent


def test_a_flat_mask_is_refused_before_any_step_unless_the_orders_agree():
    with pytest.raises(tfl.Error, match=f"reset after step 0.*{UNCLEAR}"):
        train(small("A2C", functools.partial(Shop, flat=True)), 16)
    assert tfl.check_env(Shop(SORTED, flat=True), steps=5).episodes == 5


@pytest.mark.slow
def test_an_agent_its_checkpoint_and_its_keras_file_take_only_masks_by_part(agent):
    for policy in (agent, tfl.load(agent.save("agent.tfl"))):
        assert policy.act([0], MASK) == LEGAL
        for mask in (FLAT, [MASK["machine"], MASK["job"]]):
            with pytest.raises(tfl.Error, match=UNCLEAR):
                policy.act([0], mask)
    with pytest.raises(tfl.Error, match=r"3 flags for action\['job'\]"):
        agent.act([0], {"machine": [1, 0, 0, 0], "job": [0, 1]})
    agent.policy.save("policy.keras")
    model, seen = keras.saving.load_model("policy.keras"), np.zeros((1, 1), np.float32)
    assert model(seen, {key: np.uint8([x]) for key, x in MASK.items()})["action_job"] == 2
    with pytest.raises(tfl.Error, match=UNCLEAR):
        model(seen, FLAT[None])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["savedmodel", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_has_a_mask_input_for_each_part(agent, kind):
    policy = tfl.load_policy(path := agent.export("out", kind))
    assert policy.act([0], MASK) == LEGAL
    assert policy.evaluate(Shop(SORTED, flat=True), 1).mean_return == 1
    with pytest.raises(tfl.Error, match=UNCLEAR):
        policy.act([0], FLAT)
    if kind == "savedmodel":
        inputs = {f"action_mask__{key}": [flags] for key, flags in MASK.items()}
        assert Graph(path).run({"observation": [[0]], **inputs})["action_job"] == [2]
        with stand_in(path.parent) as server:
            served = tfl.load_policy(server.url)
            assert served.act([0], MASK) == LEGAL
            assert served.evaluate(Shop, 1).mean_return == 1


def test_a_recorded_dataset_has_masks_by_part_and_a_flat_one_is_refused(agent):
    log = tfl.Dataset.load(tfl.record(None, Shop, 4, seed=0).save("log.npz"))
    assert log.action_masks["job"].tolist() == [MASK["job"]] * 4
    assert len(agent.acting_on(log)[0].fields(np.arange(4))["action_mask"]) == 4

    def flat(space):
        steps = log.observations, log.actions, log.rewards, log.next_observations
        named = dict(
            zip(("observations", "actions", "rewards", "next_observations"), steps, strict=True)
        )
        masks = np.tile(spaces.flatten(space, LEGAL), (4, 1))
        ends = {"terminated": log.terminated, "truncated": log.truncated}
        known = {"observation_space": UNIT, "action_space": space}
        made = tfl.Dataset.from_arrays(**named, **ends, **known, action_masks=masks)
        return tfl.Dataset.load(made.save("flat.npz"))

    agent.acting_on(flat(SORTED))
    with pytest.raises(tfl.Error, match=UNCLEAR):
        agent.acting_on(flat(ORDER))


def test_a_task_stored_without_an_order_goes_on_reading_masks_in_sorted_order():
    stored = Task(UNIT, SORTED, masked=True).describe()
    del stored["sorted_masks"]
    in_env = require_same_task(Task.rebuild(upgrade.task(stored)), EnvMaker(Shop))
    for task in (in_env, Task.rebuild(in_env.describe())):
        assert task.read([0], FLAT, batched=False)["action_mask"].tolist() == [FLAT.tolist()]
