"""The state that an algorithm keeps in its attributes, found by inspection."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import UsageError
from tfagents_lite.networks import layers_in, move_target
from tfagents_lite.state import MisfitError, State, Stored

_HOLDERS = (keras.Layer, keras.Optimizer, keras.Variable, tf.Variable)
_WITH_GENERATOR = (tf.random.Generator, keras.random.SeedGenerator)
# Keys under which the agent's parts keep their own state.
_RESERVED = ("steps", "updates", "clock")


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

    def state(self) -> State:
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

    def switches(self) -> dict[str, Any]:
        """Everything with a `trainable` flag, outermost first, named after its weights."""
        weights = self.weights()
        names = {id(weight): name for name, weight in weights.items()}
        layers = [x for x in layers_in(*self.models()) if x.weights]
        return {
            f"{type(x).__name__} of {len(x.weights)} from {names.get(id(x.weights[0]))}": x
            for x in layers
        } | weights

    def migrate(self, state: State) -> State:
        """Format 1 first saved a subclass's variable in the place of a part's, under its key."""
        missing = [k for k in self.state() if k not in state and _owner(k).startswith("own.")]
        renamed = {key.replace("own.", "", 1): key for key in missing}
        return {renamed.get(key, key): value for key, value in state.items()}

    def restore(self, stored: Stored, may_differ: bool, first_release: bool) -> None:
        """Restore all but the optimizers. With `may_differ`, attributes may have come or gone.

        The `first_release` did not save what modules, metrics and generators hold.
        """
        mine = self.state()
        theirs = {k for k in stored.state if k.startswith(("weights/", "state/"))}
        theirs = {key for key in theirs if _owner(key) not in _RESERVED}
        odd = set(map(_owner, mine)) ^ set(map(_owner, theirs))
        unsaved = {
            key for key in odd & self.held.keys() if first_release and re.search(r"\.\D", key)
        }
        if unsaved and not may_differ:
            warnings.warn(
                f"The checkpoint does not hold {', '.join(sorted(unsaved))}, which keeps its "
                "initial value.",
                stacklevel=2,
            )
        apart = self.of_type(keras.Optimizer).keys() | (odd if may_differ else unsaved)
        if extra := sorted(k for k in theirs - mine.keys() if _owner(k) not in apart):
            raise MisfitError(f"the agent has no place for {extra[0]}")
        stored.assign({key: x for key, x in mine.items() if _owner(key) not in apart})
        for key in odd & self.of_type(keras.Layer).keys():
            if key.startswith("target_") and (source := key.removeprefix("target_")) in self.held:
                move_target(self.held[key], self.held[source], 1.0)

    def arrange(self, named: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Weights by name, as a list for `set_weights`. A new target gets its network's."""
        return [
            named.get(name, named.get(name.removeprefix("target_"), np.array(weight)))
            for name, weight in self.weights().items()
        ]

    def set_trainable(self, flags: Mapping[str, bool], keep_frozen: Iterable[keras.Layer]) -> None:
        """Set the flags that `switches` named, but unfreeze nothing in `keep_frozen`."""
        kept = [x for layer in layers_in(*keep_frozen) for x in (layer, *layer.weights)]
        frozen = {id(x) for x in kept if not x.trainable}
        for name, part in self.switches().items():
            wanted = flags.get(name, part.trainable) and id(part) not in frozen
            if part.trainable != wanted:
                part.trainable = wanted
