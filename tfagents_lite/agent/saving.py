"""Finding an agent's state, and writing it down as a checkpoint or an export's card."""

import dataclasses
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import __version__
from tfagents_lite.checkpoints import archive
from tfagents_lite.checkpoints.archive import BestScore, Lineage, Manifest
from tfagents_lite.checkpoints.plain import to_json
from tfagents_lite.checkpoints.settings import readable, storable
from tfagents_lite.envs.secrets import gaps
from tfagents_lite.errors import SettingsError, StorageError, UsageError
from tfagents_lite.models import full_precision, move_target, seeded
from tfagents_lite.networks import layers_in
from tfagents_lite.running.evaluation import Best
from tfagents_lite.settings import SETTINGS_BASES
from tfagents_lite.spaces.task import examples
from tfagents_lite.state import StateDict, StateMismatchError, Stored

if TYPE_CHECKING:
    from tfagents_lite.agent.agent import Agent

_HOLDERS = (keras.Layer, keras.Optimizer, keras.Variable, tf.Variable)
_WITH_GENERATOR = (tf.random.Generator, keras.random.SeedGenerator)
# Keys under which the agent's parts keep their own state.
_RESERVED = ("steps", "updates", "clock")
_RECIPE = ("wrappers", "reset_options", "observation_keys")


def _walk(key: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Indices and attribute names extend the key, after a dot."""
    parts = keras.tree.flatten(value) if isinstance(value, list | tuple | dict) else [value]
    for index, part in enumerate(parts):
        name = key if part is value else f"{key}.{index}"
        if isinstance(part, _HOLDERS):
            yield name, part
        elif isinstance(part, _WITH_GENERATOR):
            yield f"{name}.state", part.state
        elif isinstance(part, keras.Metric):
            yield from _walk(f"{name}.variables", list(part.variables), seen)
        elif isinstance(part, tf.Module) and id(part) not in seen:
            seen.add(id(part))
            for inner, held in sorted(vars(part).items()):
                if not inner.startswith("_self_"):  # TensorFlow's own bookkeeping.
                    yield from _walk(f"{name}.{inner}", held, seen)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Each variable under the first of its names."""
    first: dict[int, tuple[str, Any]] = {}
    for name, variable in pairs:
        first.setdefault(id(variable), (name, variable))
    named = dict(first.values())
    if len(named) < len(first):
        names = [name for name, _ in first.values()]
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"Two of this agent's variables would be saved as {twice}. Rename one.")
    return named


def _owner(key: str) -> str:
    return key.split("/")[1]


class Attributes:
    """Models, optimizers and variables by key. The keys and their order are part of the format.

    A key is an attribute's name without leading underscores, after `own.` if that is taken.
    """

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.held: dict[str, Any] = {}
        self._private: set[str] = set()
        for attribute, value in sorted(attributes.items()):
            for key, part in _walk(attribute.lstrip("_"), value, set()):
                while key in self.held or key in _RESERVED:
                    key = f"own.{key}"
                self.held[key] = part
                if attribute.startswith("_") or re.search(r"\.\d", key):
                    self._private.add(key)

    def of_type(self, kind: Any) -> dict[str, Any]:
        return {key: part for key, part in self.held.items() if isinstance(part, kind)}

    def models(self) -> list[keras.Layer]:
        return list(self.of_type(keras.Layer).values())

    def weights(self) -> dict[str, keras.Variable]:
        def pairs() -> Iterator[tuple[str, Any]]:
            # The policy last, so that its networks go by their own names.
            for key, part in sorted(self.held.items(), key=lambda pair: pair[0] == "policy"):
                if isinstance(part, keras.Layer):
                    yield from ((f"{key}/{index}", w) for index, w in enumerate(part.weights))
                elif isinstance(part, keras.Variable) and key not in self._private:
                    yield key, part

        return _unique(pairs())

    def state(self) -> StateDict:
        def pairs() -> Iterator[tuple[str, Any]]:
            yield from ((f"weights/{key}", w) for key, w in self.weights().items())
            for key, part in self.held.items():
                if isinstance(part, keras.Variable | tf.Variable):
                    yield f"state/{key}", part
                elif isinstance(part, keras.Optimizer):
                    yield from ((f"state/{key}/{i}", v) for i, v in enumerate(part.variables))
                elif not key.startswith("target_"):
                    # Dropout's generators. A target never draws from its own.
                    seeds = (v for v in part.variables if "seed_generator" in v.path)
                    yield from ((f"state/{key}/{i}", v) for i, v in enumerate(seeds))

        return _unique(pairs())

    def freezable(self) -> dict[str, Any]:
        """Everything with a `trainable` flag, outermost first, named after its weights."""
        weights = self.weights()
        names = {id(weight): name for name, weight in weights.items()}
        layers = [x for x in layers_in(*self.models()) if x.weights]
        return {
            f"{type(x).__name__} of {len(x.weights)} from {names.get(id(x.weights[0]))}": x
            for x in layers
        } | weights

    def restore(self, stored: Stored, may_differ: bool) -> None:
        """Restore all but the optimizers. With `may_differ`, attributes may have come or gone."""
        mine = self.state()
        theirs = {k for k in stored.state if k.startswith(("weights/", "state/"))}
        theirs = {key for key in theirs if _owner(key) not in _RESERVED}
        unmatched = set(map(_owner, mine)) ^ set(map(_owner, theirs))
        skipped = self.of_type(keras.Optimizer).keys() | (unmatched if may_differ else set())
        if extra := sorted(k for k in theirs - mine.keys() if _owner(k) not in skipped):
            raise StateMismatchError(f"the agent has no place for {extra[0]}")
        stored.assign({key: x for key, x in mine.items() if _owner(key) not in skipped})
        for key in unmatched & self.of_type(keras.Layer).keys():
            if key.startswith("target_") and (source := key.removeprefix("target_")) in self.held:
                move_target(self.held[key], self.held[source], 1.0)

    def in_order(self, named: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Weights by name, as a list for `set_weights`. A new target gets its network's."""
        return [
            named.get(name, named.get(name.removeprefix("target_"), np.array(weight)))
            for name, weight in self.weights().items()
        ]

    def set_trainable(self, flags: Mapping[str, bool], keep_frozen: Iterable[keras.Layer]) -> None:
        """Set the flags that `freezable` named, but unfreeze nothing in `keep_frozen`."""
        kept = [x for layer in layers_in(*keep_frozen) for x in (layer, *layer.weights)]
        frozen = {id(x) for x in kept if not x.trainable}
        for name, part in self.freezable().items():
            wanted = flags.get(name, part.trainable) and id(part) not in frozen
            if part.trainable != wanted:
                part.trainable = wanted


@dataclasses.dataclass
class RunRecord:
    """Facts about an agent's run that `configure` keeps."""

    loaded: bool
    given: set[str]
    """The settings that the user has named. A loaded agent counts all as such."""
    starting_weights: dict[int, tuple[keras.Variable, np.ndarray]] = dataclasses.field(
        default_factory=dict
    )
    """By id, each variable of the user's own models, with its value before any training."""
    fitting: bool = False
    lineage: Lineage = dataclasses.field(default_factory=Lineage)
    preset_steps: int | None = None
    score: dict[str, Any] | None = None
    """The last evaluation, for an export's card."""


def built_in_bases(kind: "type[Agent]") -> "list[type[Agent]]":
    """The classes among `kind` and its bases that this package has registered with Keras."""
    names = {base: keras.saving.get_registered_name(base) for base in kind.__mro__}
    return [base for base, name in names.items() if name.startswith("tfagents_lite>")]


def own_settings(kind: "type[Agent]") -> set[str]:
    """The settings that a user's subclass has added. Any of them may shape its networks."""
    bases = [base for base in SETTINGS_BASES if issubclass(kind.Settings, base)]
    bases += [base.Settings for base in built_in_bases(kind)]
    return set(kind.Settings.model_fields).difference(*(base.model_fields for base in bases))


def versions() -> dict[str, str]:
    return {
        "tfagents_lite": __version__,
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "gymnasium": importlib.metadata.version("gymnasium"),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def _env_changes(agent: "Agent") -> tuple[dict[str, Any], list[str]]:
    """The values of `set_attr` that can be stored, and the names of all else."""
    changes = agent._envs.changes.for_new_envs()
    values = {name: storable(list(x), name) for name, x in changes.values.items()}
    unsaved = {path[0] for path in gaps(values)}
    plain = {name: to_json(x) for name, x in values.items() if name not in unsaved}
    return plain, sorted(changes.lost | unsaved)


def model_outputs(agent: "Agent") -> np.ndarray:
    """What the user's models compute on fixed inputs, to check a rebuilt agent against."""
    fields = examples(agent._envs.task, 4, agent.policy.memory)
    with full_precision(*agent._attributes().models()), seeded(0):
        results = [agent.policy.output_of(fields)[0]]
        if "critic" in agent._builder.given:
            results.append(agent._scaled_value(fields))
    return np.concatenate([np.ravel(result) for result in results])


def best_score(best: Best | None) -> BestScore | None:
    return None if best is None else BestScore.model_validate(best, from_attributes=True)


def holds_best(agent: "Agent") -> bool:
    best = agent.best
    return best is not None and all(map(np.array_equal, best.weights, agent.get_weights()))


def snapshot(agent: "Agent", replay: bool) -> tuple[Manifest, StateDict]:
    """All that a checkpoint holds. The state is the agent's own variables, not a copy."""
    agent._notice_freezing()
    attributes = agent._attributes()
    best, (env_attributes, env_changes) = agent.best, _env_changes(agent)
    manifest = Manifest(
        agent=keras.saving.get_registered_name(type(agent)),
        versions=versions(),
        seed=agent.seed,
        steps=agent.steps,
        env_id=agent._envs.id,
        env_name=agent._envs.name,
        task=agent._envs.task.describe(),
        settings=agent.get_config(),
        requested=min(agent._learner.requested, agent.steps),
        preset_steps=agent._record.preset_steps,
        draws=agent._learner.draws,
        diverged=agent._learner.diverged,
        replay=replay,
        best=best_score(best),
        env_title=agent._envs.title,
        env_identity=agent._envs.identity,
        env_attributes=env_attributes,
        env_changes=env_changes,
        lineage=agent._record.lineage.at(agent.timeline_step),
        unscored_step=agent.unscored_step,
        setting_changes=agent.setting_changes,
        trainable={name: x.trainable for name, x in attributes.freezable().items()},
        without_weight_decay=[
            name
            for name, w in attributes.weights().items()
            if not agent._learner.optimizers.decays(w)
        ],
        assigned_rates=[
            name
            for name, optimizer in attributes.of_type(keras.Optimizer).items()
            if agent._learner.optimizers.has_assigned_rate(optimizer)
        ],
    )
    state = attributes.state()
    for part in agent._stateful_parts():
        state |= part.state(replay)
    return manifest, state | {f"best/{i}": x for i, x in enumerate(best.weights if best else ())}


def checkpoint(agent: "Agent", replay: bool) -> tuple[Manifest, StateDict]:
    """`snapshot`, with what a later load checks the user's models against."""
    manifest, state = snapshot(agent, replay)
    return manifest, state | ({"behaviour": model_outputs(agent)} if agent._builder.given else {})


def file_path(given: str | os.PathLike[str]) -> Path:
    if (path := Path(given)).is_dir():
        raise StorageError(
            f"{path} is a folder. A checkpoint is one file, such as {path / 'agent.tfl'}."
        )
    return path


def save(agent: "Agent", path: str | os.PathLike[str], replay: bool) -> Path:
    archive.write_checkpoint(path := file_path(path), *checkpoint(agent, replay))
    return path


def require_shapes(mine: Mapping[str, keras.Variable], weights: Sequence[np.ndarray]) -> None:
    shapes = [tuple(weight.shape) for weight in mine.values()]
    if shapes != [np.shape(weight) for weight in weights]:
        raise SettingsError(f"set_weights needs {len(mine)} arrays, of the shapes {shapes}.")


def card(agent: "Agent") -> dict[str, Any]:
    """What an export says about where it came from."""
    settings = agent.get_config(redacted=True)
    score, steps, best = None, agent.timeline_step, agent.best
    if best is not None and holds_best(agent):
        score, steps = {"mean_return": best.mean_return, "mean_cost": best.mean_cost}, best.steps
    last = agent._record.score
    if last is not None and last["updates"] == (agent.updates, agent.offline_updates):
        score = {name: value for name, value in last.items() if name != "updates"}
    return {
        "agent": type(agent).__name__,
        "env": agent._envs.title,
        "env_maker": agent._envs.name,
        "seed": agent.seed,
        "steps": steps,
        "settings": readable(settings),
        "env_kwargs": settings["env_kwargs"],
        "env_recipe": {name: settings[name] for name in _RECIPE},
        "score": score and {name: x for name, x in score.items() if x is not None},
        "versions": versions(),
    }
