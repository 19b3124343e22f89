"""SameStep autoreset, with envs that reuse their observation arrays."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

import tfagents_lite as tfl
from tfagents_lite.envs.pools import VectorPool

BOX = spaces.Box(0, 9, (1,))


class Reusing(gymnasium.Env):
    """Counts to 3 in one array, beside a count in new arrays and a constant."""

    observation_space = spaces.Dict(count=BOX, fresh=BOX, fixed=BOX)
    action_space = spaces.Discrete(2)

    def __init__(self, copies=False):
        self.count, self.copies = np.zeros(1, np.float32), copies

    def look(self):
        count = self.count.copy() if self.copies else self.count
        return {"count": count, "fresh": self.count.copy(), "fixed": np.ones(1, np.float32)}

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.look(), {}

    def step(self, action):
        self.count += 1
        return self.look(), 1.0, False, bool(self.count[0] == 3), {}


def counts_after(envs):
    try:
        return tfl.record(None, envs, 4, seed=0).next_observations["count"].ravel().tolist()
    finally:
        envs.close()


def test_a_wrapped_sync_env_keeps_its_last_observations_and_its_envs():
    inner = SyncVectorEnv([Reusing] * 2, autoreset_mode="SameStep")
    assert counts_after(VectorWrapper(inner)) == [1, 2, 3] * 4
    assert [type(env) for env in inner.envs] == [Reusing] * 2


@pytest.mark.slow
def test_an_async_env_is_refused_only_if_it_overwrites_them():
    def make(copies):
        makers = [functools.partial(Reusing, copies)] * 2
        return AsyncVectorEnv(makers, context="spawn", autoreset_mode="SameStep")

    assert counts_after(make(True)) == [1, 2, 3] * 4
    with pytest.raises(tfl.Error, match=r"last observation\['count'\].*NextStep"):
        counts_after(make(False))


def test_a_native_env_is_refused_also_when_hindsight_keeps_its_info():
    native = VectorEnv()
    inner = SyncVectorEnv([Reusing] * 2, autoreset_mode="SameStep")
    vars(native).update(vars(inner), reset=inner.reset, step=inner.step)
    pool = VectorPool(native, ask_for_mask=False)
    pool.whole_info = True
    pool.start([0, 1])
    for _ in range(2):
        list(pool.step([0, 1], [0, 0]))
    with pytest.raises(tfl.Error, match=r"last observation\['count'\]"):
        list(pool.step([0, 1], [0, 0]))
