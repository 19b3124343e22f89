"""Algorithms and parts that a user writes, and the rule that ours have no privileges."""

import ast
import functools
import importlib
import inspect
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import ALL, ROOT, assert_resumes_exactly, small, train
from tests.helpers.envs import Counter


def public_objects(module=tfl):
    for name in module.__all__:
        yield (found := getattr(module, name))
        if inspect.ismodule(found):
            yield from public_objects(found)


@pytest.mark.parametrize("name", ALL)
def test_a_built_in_algorithm_is_shallow_and_uses_only_public_names(name):
    kind, public = getattr(tfl, name), set(map(id, public_objects()))
    assert kind.__mro__.index(tfl.Agent) <= 2
    module = inspect.getmodule(kind)
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tfagents_lite"):
            home = importlib.import_module(node.module)
            assert [x.name for x in node.names if id(getattr(home, x.name)) not in public] == []
    for node in attributes:
        owner = vars(module).get(getattr(node.value, "id", None))
        if inspect.ismodule(owner) and id(owner) in public:
            assert node.attr in owner.__all__
    own = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    own |= {x.attr for x in attributes if isinstance(x.ctx, ast.Store)}
    private = {x for x in own | {x.attr for x in attributes} if x.startswith("_") and x[1] != "_"}
    assert private <= own | {"_replace"}  # A named tuple's, which is public.
    assert [x for x in private if hasattr(kind.__base__, x)] == []


@functools.cache
def example(file):
    return runpy.run_path(str(ROOT / "examples" / file))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("file", "name", "settings"),
    [("qr_dqn.py", "QRDQN", {"warmup_steps": 8}), ("pqn.py", "PQN", {"batch_size": 4})],
)
def test_an_example_algorithm_resumes_exactly_and_exports(file, name, settings):
    assert len((ROOT / "examples" / file).read_text().splitlines()) < 100
    sizes = {"num_envs": 2, "rollout_length": 4, "hidden_units": (8,), "jit_compile": False}
    agent = example(file)[name]("CartPole-v1", seed=0, **sizes, **settings)
    assert_resumes_exactly(agent, 24, 24)
    batch = np.ones((1, 4), np.float32)
    agent.policy.save("policy.keras")
    for policy in (
        tfl.load_policy(agent.export("out")).predict,
        keras.models.load_model("policy.keras"),
    ):
        np.testing.assert_allclose(
            policy(batch)["q_values"], agent.predict(batch)["q_values"], 1e-5
        )


def test_an_optimizer_in_a_list_logs_under_the_plain_tag():
    class Listed(tfl.A2C):
        def build(self):
            super().build()
            self.others = [self.make_optimizer(self.critic)]

        def train_step(self, batch, key):
            features = self.encoder(batch.observation)
            self.minimize(lambda: tf.reduce_mean(self.critic(features)), self.critic, *self.others)
            return {}

    logs = train(small("A2C", kind=Listed), 8)
    assert [tag for tag in logs if tag.endswith("norm")] == ["train/gradient_norm"]


class Latest(tfl.experience.Experience):
    """Hands on the sum of all rewards so far."""

    def build(self):
        self.variables["total"] = tf.Variable(0.0)

    def learn(self, rollout):
        self.update(self.variables["total"].assign_add(tf.reduce_sum(rollout.reward)))


class Alternating(tfl.exploration.Exploration):
    def initial_state(self, head, envs):
        return {"turn": tf.zeros((envs, 1))}

    def choose(self, head, output, mask, state, draws):
        return tf.cast(state["turn"][:, 0], tf.int32), {"turn": 1 - state["turn"]}


class Assembled(tfl.Agent):
    Settings = tfl.settings.GradientSettings

    def build(self):
        head = tfl.heads.QValues(self.action_space)
        self.policy = self.make_policy(
            self.make_encoder(), self.make_network("q", lambda: keras.layers.Dense(2), head), head
        )
        self.exploration, self.experience = Alternating(), Latest()

    def train_step(self, batch, key):
        return {"total": batch, "steps": self.step_count, "updates": self.update_count}


def test_own_parts_act_learn_and_are_saved():
    taken = []

    class Noting(Counter):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    agent = Assembled(Noting)
    train(agent, 4)
    agent = tfl.load(agent.save("agent.tfl"), Noting, {"Assembled": Assembled}, exact_resume=True)
    history = train(agent, 3, steps_per_epoch=1)
    # Episodes have three steps, and loading replays the fourth step.
    assert taken == [0, 1, 0, 0, 0, 1, 0, 0]
    assert history["total"] == history["steps"] == [5, 6, 7]
    assert history["updates"] == [4, 5, 6]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda agent: agent.make_target(agent.policy.network), "Call schedule_targets"),
        (lambda agent: setattr(agent, "experience", tfl.experience.Replay()), "ReplaySettings"),
        (lambda agent: tfl.heads.Squashed(agent.action_space), "Mistaken needs a Box"),
        (lambda agent: setattr(agent, "experience", []), "build must set"),
        (lambda agent: setattr(agent, "_learner", 1), "own parts as _learner"),
        (lambda agent: setattr(agent, "target_policy", keras.layers.Dense(1)), "make_target"),
    ],
)
def test_a_mistake_in_build_is_named(mistake, message):
    class Mistaken(Assembled):
        def build(self):
            super().build()
            mistake(self)

    with pytest.raises(tfl.Error, match=message):
        Mistaken(Counter)


def test_a_part_cannot_be_swapped_after_build():
    with pytest.raises(tfl.Error, match="only be set in build"):
        small("DQN").exploration = Alternating()
