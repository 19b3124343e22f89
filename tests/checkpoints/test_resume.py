"""N steps, save, a new process, N steps: the same as 2N steps."""

import functools
import warnings
from pathlib import Path

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ALL, python, replayed, small, task_for, train, whole_state
from tests.helpers.envs import Counter
from tfagents_lite.schedules import Linear

CONTINUE = """
import pathlib, pickle, warnings
import tfagents_lite as tfl
from tests.helpers.agents import whole_state
import numpy as np

def refuse(*arguments, **options):
    raise AssertionError("a checkpoint was unpickled")

pickle.load = pickle.loads = pickle.Unpickler = refuse
warnings.simplefilter("error", UserWarning)
for path in pathlib.Path().glob("*.tfl"):
    agent = tfl.load(path)
    agent.fit(int(path.stem), verbose=0)
    np.savez(path.stem, **whole_state(agent))
"""
EVERYTHING = {"normalize_observations": True, "learning_rate": Linear(0.01, 0.001, 300)}
EXTRAS = {
    "DQN": {"prioritized": True, "n_step": 3, "frame_stack": 2, "epsilon": Linear(1, 0, 300)},
    "DDPG": {"noise": "ou", "normalize_rewards": True},
}


def assert_resumes(agents):
    """`agents` maps a step count to an agent, which trains that long twice."""
    for steps, agent in agents.items():
        train(agent, steps)
        agent.save(f"{steps}.tfl")
        train(agent, steps)
    python("-c", CONTINUE)
    for steps, agent in agents.items():
        np.testing.assert_equal(dict(np.load(f"{steps}.npz")), whole_state(agent), repr(agent))


@pytest.mark.slow
def test_a_new_process_continues_every_agent_bit_for_bit():
    # The last ends at an episode's boundary.
    agents = {90: small("SAC", "Hopper-v5"), 400: small("A2C", "Pendulum-v1")}
    for index, name in enumerate(ALL):
        make = functools.partial(small, name, **EVERYTHING, **EXTRAS.get(name, {}))
        agents[101 + 4 * index] = make(task_for(name), jit_compile=name in ("A2C", "DDPG"))
        agents[103 + 4 * index] = make("tf/" + task_for(name), jit_compile=name == "DQN")
    assert_resumes(agents)


@pytest.mark.slow
def test_a_seed_gives_the_same_weights_in_another_process():
    agent = small("TD3")
    train(agent, 40)
    code = "a = small('TD3'); train(a, 40); a.save('other.tfl')"
    python("-c", "from tests.helpers.agents import *;" + code, PYTHONHASHSEED="5")
    np.testing.assert_equal(whole_state(tfl.load("other.tfl")), whole_state(agent))


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["somewhere else", "exact_resume is off"])
def test_an_episode_that_cannot_be_replayed_is_dropped_with_one_warning(cause):
    agent = small("DQN", lambda: Counter(100), exact_resume="off" not in cause, warmup_steps=99)
    train(agent, 12)
    drifting = functools.partial(Counter, 100, trouble=lambda _: {"reward": 2.0})
    agent = tfl.load(agent.save("agent.tfl"), drifting)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "DQN made no update")
        train(agent, 8), train(agent, 8)
    assert [cause in str(w.message) for w in caught if w.category is UserWarning] == [True]
    drawn = replayed(agent, n_step=3)
    assert set(drawn.reward) == {1, 1.5, 1.75, 2, 3, 3.5}  # No window mixes the two.


@pytest.mark.slow
def test_without_replay_it_is_smaller_and_warms_up_again():
    agent = small("DQN", replay_capacity=5000, warmup_steps=1000)
    train(agent, 2000)
    sizes = [Path(agent.save(f"{x}.tfl", replay=x)).stat().st_size for x in (True, False)]
    assert sizes[1] < sizes[0] / 3
    loaded = tfl.load("False.tfl")
    train(loaded, 900)
    assert loaded.updates == agent.updates
    train(loaded, 200)
    assert loaded.updates > agent.updates
