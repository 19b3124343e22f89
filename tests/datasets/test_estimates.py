import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.envs import Counter

QUICK = {"updates": 1500, "hidden_units": (32,), "batch_size": 64, "verbose": 0}


class Paying(Counter):
    """Pays 1, and 2 more for the action 1."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 2 * action, *rest


@pytest.fixture(scope="module")
def always_one():
    agent = small("DQN", Paying, learning_rate=0.05)
    agent.imitate(tfl.record(lambda seen: 1, Paying, 5), 50, verbose=0)
    return agent


@pytest.mark.parametrize("terminates", [False, True])
def test_the_estimate_is_the_policys_return_and_not_the_logs(always_one, terminates):
    log = tfl.record(None, Paying, 200, seed=0, env_kwargs={"terminates": terminates})
    policy = tfl.load_policy(always_one.export("model")) if terminates else always_one
    estimate = tfl.estimate_return(policy, log, 0.5, **QUICK)
    assert estimate == pytest.approx(3 * 1.75, rel=0.05)
    assert estimate.logged_return == pytest.approx(2 * 1.75, rel=0.05)
    assert (estimate.unsupported, estimate.max_steps) == (0, None if terminates else 3)


def test_it_warns_of_actions_that_the_log_lacks(always_one):
    log = tfl.record(lambda seen: 0, Paying, 20)
    with pytest.warns(UserWarning, match="At 100% of the logged observations"):
        assert np.isfinite(tfl.estimate_return(always_one, log, 0.5, **QUICK | {"updates": 1}))


def test_what_it_cannot_judge_is_refused(always_one):
    log = tfl.record(None, Paying, 2, seed=0)
    with pytest.raises(tfl.Error, match="memory"):
        tfl.estimate_return(small("DQN", Paying, memory="gru"), log, 0.5)
    with pytest.raises(tfl.Error, match="sets n_step itself"):
        tfl.estimate_return(always_one, log, 0.5, n_step=3)
    with pytest.raises(tfl.Error, match="gamma"):
        tfl.estimate_return(always_one, log, 1.5)
