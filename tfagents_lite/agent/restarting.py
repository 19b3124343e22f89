"""`restart`: making an agent new again, in place."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfagents_lite.agent import assembly, changing, reuse, saving
from tfagents_lite.compiling import inside_xla
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.experience.transfer import empty_buffer
from tfagents_lite.settings import AgentSettings
from tfagents_lite.values import whole_number

if TYPE_CHECKING:
    from tfagents_lite.agent.agent import Agent


def _refuse_unless_possible(agent: "Agent", changes: Mapping[str, Any]) -> None:
    inside_xla.get_clear(agent._learner.programs)
    if agent._record.fitting:
        raise UsageError("An agent cannot restart during fit. Set stop_training first.")
    if agent._record.loaded and (names := sorted(agent._builder.given.keys() - changes.keys())):
        raise SettingsError(
            f"A checkpoint does not hold the weights that your {names[0]} started from. "
            f"Give it again: agent.restart({names[0]}=...)."
        )
    if "env" in changes:
        raise SettingsError("restart keeps the env. Call agent.configure(env) first.")
    outside = {k: x for k, x in vars(agent).items() if k not in agent._builder.attributes}
    if names := sorted(saving.Attributes(outside).held):
        raise UsageError(f"restart cannot make {names[0]} new, unless build creates it.")


def _settings(agent: "Agent", changes: Mapping[str, Any]) -> AgentSettings:
    """What the user has given so far, with `changes`. The other settings take their defaults."""
    kind, name, record = agent.Settings, type(agent).__name__, agent._record
    kept = {k: x for k, x in agent.settings if k in record.given and k not in changes}
    if "env_kwargs" in kept and agent._envs.is_given:
        kept["env_kwargs"] = changing.needed_kwargs(kept["env_kwargs"], agent._envs.maker.given)
    if not record.loaded:
        return kind.read(name, kept | dict(changes))
    return kind.read(name, changing.merged_settings(kind, name, agent.get_config(), kept, changes))


def restart(agent: "Agent", seed: int | None, changes: Mapping[str, Any]) -> None:
    _refuse_unless_possible(agent, changes)
    seed = agent.seed if seed is None else whole_number("seed", seed, minimum=0)
    settings = _settings(agent, changes)
    old, envs, learner = agent._record, agent._envs, agent._learner
    new_envs, before = envs.anew(settings, seed), dict(vars(agent))
    record = saving.RunRecord(False, old.given | changes.keys(), preset_steps=old.preset_steps)
    same_rows = new_envs.task.describe() == envs.task.describe() and "device" not in changes
    replays = {k: x for k, x in agent._builder.made.items() if isinstance(x, Buffer) and same_rows}
    shelf = reuse.shelf_for(agent, new_envs, changes.keys(), same_networks=False)
    trained = [(variable, np.array(variable)) for variable, _ in old.starting_weights.values()]
    try:
        for variable, value in old.starting_weights.values():
            variable.assign(value)
        for attribute in agent._builder.attributes & vars(agent).keys():
            delattr(agent, attribute)
        with learner.placement.scope():
            assembly.begin(agent, new_envs, seed, record, replays, shelf)
    except BaseException:
        new_envs.close()
        agent.__dict__ = before
        for variable, value in trained:
            variable.assign(value)
        raise
    learner.programs.drop()
    envs.close()
    for replay in replays.values():
        if any(replay is x for x in agent._builder.made.values()):
            empty_buffer(replay)
