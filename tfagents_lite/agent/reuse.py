"""When an agent that is built again may keep its traced programs.

Whatever these rules cannot vouch for is traced again. XLA then still compiles only a new graph.
"""

from collections.abc import Set
from typing import TYPE_CHECKING, Any

from tfagents_lite.agent import saving
from tfagents_lite.envs.wrappers import ENV_SETTINGS
from tfagents_lite.networks import layers_in
from tfagents_lite.programs import Constants, Shelf
from tfagents_lite.running.training_envs import TrainingEnvs

if TYPE_CHECKING:
    from tfagents_lite.agent.agent import Agent

# These run only inside a trace, where reading a setting is noticed.
_TRACED_METHODS = ("train_step", "estimate_value")
# These act in Python, apart from any program.
_UNTRACED = (*ENV_SETTINGS, "subprocess", "env_thread", "exact_resume", "conservatism")
_RUN_STATE = ("stop_training", "unscored_step")


def _builds_its_own_way(kind: "type[Agent]") -> bool:
    """Whether a user's code takes part in building, and may have stored a setting anywhere."""
    ours = next(iter(saving.built_in_bases(kind)), None)
    if ours is None:
        return True
    methods = (x for x in dir(ours) if x not in (*_TRACED_METHODS, "Settings"))
    # A class method is bound anew at each access, so compare the plain functions.
    return any(
        getattr(kind, x) is not method
        for x in methods
        if isinstance(method := getattr(ours, x), type(_builds_its_own_way))
    )


def shelf_for(
    agent: "Agent", envs: TrainingEnvs, changed: Set[str], same_networks: bool
) -> Shelf | None:
    """What the agent's next build may inherit, when it trains in `envs`."""
    kind = type(agent)
    # A user's model may hold constants from the seed, and a TensorFlow env is itself traced.
    new_models = agent._builder.given and not same_networks
    own_env = envs.tensor_env is not None and (envs.id is None or envs.settings.env_kwargs)
    if new_models or own_env or changed & saving.own_settings(kind) or _builds_its_own_way(kind):
        return None
    return agent._learner.programs.shelf


def constants(agent: "Agent") -> Constants:
    settings, envs, attributes = agent.settings, agent._envs, agent._attributes()
    numbers = settings.tunable() | settings.rates()
    skipped = {*numbers, *_UNTRACED, *saving.own_settings(type(agent))}
    structure: list[Any] = [
        {name: value for name, value in settings if name not in skipped},
        [name for name, x in settings.tunable().items() if x is None and name not in _UNTRACED],
        envs.task.describe(),
        envs.tensor_env and (envs.id, list(settings.env_kwargs)),
        [(type(x), x.trainable, x.dtype_policy.name) for x in layers_in(*attributes.models())],
        [weight.trainable for weight in attributes.weights().values()],
        agent._learner.optimizers.constants(),
        agent._offline and agent._offline.constants(),
        # A subclass's methods, and any plain attributes that they might read.
        [getattr(method := getattr(agent, x), "__func__", method) for x in _TRACED_METHODS],
        {
            name: value
            for name, value in vars(agent).items()
            if isinstance(value, int | float | str) and name not in _RUN_STATE
        },
    ]
    return Constants(structure, numbers | {"seed": agent.seed})
