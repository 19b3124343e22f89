"""To and from Minari, which holds whole episodes with one more observation than steps."""

import contextlib
import dataclasses
import inspect
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from tfagents_lite.envs.secrets import without_secrets
from tfagents_lite.errors import (
    DataError,
    NotFoundError,
    SettingsError,
    StorageError,
    import_extra,
)
from tfagents_lite.experience import tables
from tfagents_lite.experience.transitions import Transitions, actions_of, observations_of
from tfagents_lite.spaces.description import KeyPath, categories, nest_like, value_at_path
from tfagents_lite.spaces.fields import MASK

_PROBABILITY = "action_probability"


def _minari() -> Any:
    import_extra("h5py", "Minari", "minari")
    return import_extra("minari", "Minari", "minari")


def _parts(space: spaces.Space) -> dict[Any, spaces.Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


def _is_numeric(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_numeric, _parts(space).values()))
    return isinstance(space, spaces.Box) or categories(space) is not None


def _numeric_paths(space: spaces.Space, path: KeyPath = ()) -> list[KeyPath]:
    if _is_numeric(space):
        return [path]
    return [x for key, part in _parts(space).items() for x in _numeric_paths(part, (*path, key))]


def _selected(space: spaces.Space, values: Any, kept: list[KeyPath]) -> tuple[Any, Any]:
    """A space and its values, with only the parts at the paths `kept`."""
    if () in kept:
        return space, values
    parts = _parts(space)
    if unknown := [path[0] for path in kept if path[0] not in parts]:
        raise SettingsError(f"observation_keys has {unknown[0]!r}, which {space} lacks.")
    chosen = {
        key: _selected(part, values[key], below)
        for key, part in parts.items()
        if (below := [path[1:] for path in kept if path[0] == key])
    }
    kept_spaces, kept_values = zip(*chosen.values(), strict=True)
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(kept_spaces), kept_values
    return (
        spaces.Dict(list(zip(chosen, kept_spaces, strict=True))),
        dict(zip(chosen, kept_values, strict=True)),
    )


def _kept_paths(space: spaces.Space, keys: Any, masked: bool) -> list[KeyPath]:
    if keys is None and not _is_numeric(space):
        usable = [x[0] if len(x) == 1 else x for x in _numeric_paths(space) if x != (MASK,)]
        advice = f" To leave that out, give from_minari observation_keys={usable}." * bool(usable)
        raise DataError(f"The observation space {space} is not all numbers.{advice}")
    keys = list(_parts(space)) or [()] if keys is None else keys
    keys = [keys] if isinstance(keys, str | int) else keys
    kept = [x if isinstance(x, tuple) else (x,) for x in keys if x != MASK]
    if not kept:
        raise SettingsError(f"observation_keys must keep some part of {space}.")
    return kept + [(MASK,)] * (masked and MASK in _parts(space))


def _clipped(space: spaces.Space, actions: Any) -> Any:
    def leaf(path: KeyPath) -> np.ndarray:
        part, values = value_at_path(space, path), value_at_path(actions, path)
        if not isinstance(part, spaces.Box):
            return values
        values = values.reshape(-1, *part.shape)
        # What is not finite is left for the dataset to refuse.
        return np.where(np.isfinite(values), np.clip(values, part.low, part.high), values)

    return nest_like(space, leaf)


def _joined(parts: list[Any], rows: slice = slice(None)) -> Any:
    return tables.mapped(lambda *x: np.concatenate([np.asarray(y)[rows] for y in x]), *parts)


def _masks(episodes: list[Any]) -> list[Any] | None:
    """Each episode's masks from its infos, if the log has any."""
    masks = [(x.infos or {}).get(MASK) for x in episodes]
    if all(x is None for x in masks):
        return None
    for index, (episode, mask) in enumerate(zip(episodes, masks, strict=True)):
        lengths = set() if mask is None else {len(x) for _, x in tables.leaves(mask)}
        if lengths != {len(episode.rewards) + 1}:
            raise DataError(
                f"Episode {index:,} lacks an {MASK} for each of its observations. To read the log "
                "without its masks, give from_minari masked=False."
            )
    return masks


def _info_column(episodes: list[Any], key: str) -> np.ndarray:
    """An episode's first info is its reset's, which belongs to no step."""
    for index, episode in enumerate(episodes):
        values = (episode.infos or {}).get(key)
        if not (isinstance(values, np.ndarray) and len(values) == len(episode.rewards) + 1):
            raise DataError(f"Episode {index:,} lacks an info[{key!r}] for each of its steps.")
    return np.concatenate([episode.infos[key][1:] for episode in episodes])


def read(
    source: Any,
    observation_keys: Sequence[Any] | None,
    masked: bool,
    clip_actions: bool,
    info_keys: Sequence[str],
) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays`."""
    if isinstance(source, str):
        try:
            source = _minari().load_dataset(source.strip())
        except FileNotFoundError:
            raise NotFoundError(
                f"Minari has no dataset {source!r} on this machine. Fetch it with `minari "
                "download`, or point MINARI_DATASETS_PATH at its folder."
            ) from None
    if not hasattr(source, "iterate_episodes"):
        raise SettingsError(f"from_minari needs a Minari dataset or its id, not {source!r:.60}.")
    if not _is_numeric(source.action_space):
        raise DataError(f"The action space {source.action_space} is not all numbers.")
    kept = _kept_paths(source.observation_space, observation_keys, masked)
    episodes = list(source.iterate_episodes())
    if not episodes:
        raise DataError("This Minari dataset has no episodes.")
    selected = [_selected(source.observation_space, x.observations, kept) for x in episodes]
    space = selected[0][0]
    _kept_paths(space, None, masked)  # Refuses keys that keep a part which is not numeric.

    found = {name: _joined([getattr(x, name) for x in episodes]) for name in ("actions", "rewards")}
    if clip_actions:
        found["actions"] = _clipped(source.action_space, found["actions"])
    found["terminated"] = _joined([x.terminations for x in episodes]).astype(bool)
    found["truncated"] = _joined([x.truncations for x in episodes]).astype(bool)
    last = np.cumsum([len(x.rewards) for x in episodes]) - 1
    found["truncated"][last] |= ~found["terminated"][last]
    masks = _masks(episodes) if masked else None
    for side, rows in (("", slice(-1)), ("next_", slice(1, None))):
        found[f"{side}observations"] = _joined([values for _, values in selected], rows)
        found[f"{side}action_masks"] = masks and _joined(masks, rows)
    keys = [info_keys] if isinstance(info_keys, str) else info_keys
    found["extras"] = {key: _info_column(episodes, key) for key in keys}
    if all(_PROBABILITY in (episode.infos or {}) for episode in episodes):
        found["probabilities"] = _info_column(episodes, _PROBABILITY)
    return found | {"observation_space": space, "action_space": source.action_space}


def _episode(steps: Transitions, rows: np.ndarray) -> dict[str, Any]:
    dataset, task = steps.dataset, steps.task
    sides = ((rows, False), (rows[-1:], True))
    frames = {
        field.name: np.concatenate([steps.unrounded(field, *side) for side in sides])
        for field in task.inputs
    }
    if task.masked:
        frames[MASK] = np.concatenate([steps.frames(*side)[MASK] for side in sides])
    truncated = dataset.truncated[rows]
    truncated[-1] |= not dataset.terminated[rows[-1]]
    # Minari also wants an info for the reset.
    columns = {} if dataset.probabilities is None else {_PROBABILITY: dataset.probabilities}
    columns |= dataset.extras
    infos = {k: np.concatenate([np.zeros_like(x[:1]), x[rows]]) for k, x in columns.items()}
    if dataset.action_masks is not None:
        infos[MASK] = frames[MASK].astype(np.int8)
    return {
        "observations": observations_of(task, frames),
        "actions": actions_of(task.actions, steps.raw_actions(rows)),
        "rewards": dataset.rewards[rows],
        "terminations": dataset.terminated[rows],
        "truncations": truncated,
        "infos": infos,
    }


def require_free(name: Any) -> Path:
    """The folder for a new dataset, if Minari could list and load one under this id."""
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(name)
    except (TypeError, ValueError):
        valid = False
    else:
        # Minari takes any folder that holds one called data for a dataset.
        valid = not {"", "data"} & set(name.split("/"))
    if not valid:
        raise SettingsError(
            f"Minari cannot store {name!r:.80}. An id ends in a version, as in 'shop/rule-v0', and "
            "any namespace before it has two letters or more and is not called 'data'."
        )
    root = Path(minari.storage.get_dataset_path())
    folder = root / name
    outer = [root / x for x in Path(name).parents[:-1] if (root / x / "data").exists()]
    if taken := outer + [folder] * (folder.exists() or folder.is_symlink()):
        raise StorageError(f"Minari cannot store {name!r}: {taken[0]} exists. Choose another id.")
    return folder


@contextlib.contextmanager
def _removed_on_failure(folder: Path, name: str) -> Iterator[None]:
    """A half-written dataset would break Minari's listing of all the others."""
    namespaces = folder.parents[: name.count("/")]
    marker = _minari().namespace.NAMESPACE_METADATA_FILENAME
    new = [x for parent in namespaces for x in (parent / marker, parent) if not x.exists()]
    try:
        yield
    except BaseException as error:
        # Another process may have taken the id in the meantime.
        if not (isinstance(error, FileExistsError) or "cannot be overridden" in str(error)):
            shutil.rmtree(folder, ignore_errors=True)
            for path in new:
                with contextlib.suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()
        raise


def _public(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in arguments.items() if without_secrets(x, key) is x}


def _env_without_secrets(env: Any) -> Any:
    """Minari stores the spec of an env, with its arguments. This stand-in has only a spec."""
    spec = gymnasium.spec(env) if isinstance(env, str) else getattr(env, "spec", env)
    if not isinstance(spec, EnvSpec):
        return env
    wrappers = tuple(
        dataclasses.replace(x, kwargs=x.kwargs and _public(x.kwargs))
        for x in spec.additional_wrappers
    )
    stand_in: gymnasium.Env[Any, Any] = gymnasium.Env()
    stand_in.spec = dataclasses.replace(
        spec, kwargs=_public(spec.kwargs), additional_wrappers=wrappers
    )
    return stand_in


def write(steps: Transitions, name: str, metadata: Mapping[str, Any]) -> Any:
    """A gap in the log becomes a truncation."""
    minari, task, folder = _minari(), steps.task, require_free(name)
    create = minari.create_dataset_from_buffers
    own = {"observation_space": task.env_space, "action_space": task.actions.space}
    allowed = inspect.signature(create).parameters.keys() - {"dataset_id", "buffer", *own}
    if unknown := sorted(metadata.keys() - allowed):
        raise SettingsError(f"to_minari takes no {unknown[0]!r}. It takes {sorted(allowed)}.")
    for column in (*task.schema.observation, *task.schema.action) if task.schema else ():
        if "/" in column.name or column.name in ("", "."):
            raise DataError(f"Minari cannot store a column called {column.name!r}. Rename it.")
    steps.dataset.order.require("Minari, which holds whole episodes,")
    runs = np.split(np.arange(len(steps.dataset)), steps.dataset.starts[1:])
    buffers = [minari.data_collector.EpisodeBuffer(**_episode(steps, rows)) for rows in runs]
    try:
        envs = {k: _env_without_secrets(x) for k, x in metadata.items() if k in ("env", "eval_env")}
        with _removed_on_failure(folder, name), warnings.catch_warnings():
            # It warns of each piece of metadata that is not given.
            warnings.filterwarnings("ignore", ".*(is set to None|is None|is not provided)")
            return create(name, buffers, **{"jpeg_encoding": False, **metadata, **envs, **own})
    except Exception as error:
        cause = str(error) or "some of its metadata has the wrong type"
        raise StorageError(f"Minari cannot store {name!r}: {cause}") from error
