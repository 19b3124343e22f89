"""To and from Minari, which holds whole episodes with one more observation than steps."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfagents_lite.datasets import columns, nesting
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.errors import DataError, NotFoundError, StorageError, import_extra
from tfagents_lite.spaces.fields import MASK


def _minari() -> Any:
    import_extra("h5py", "Minari", "minari")
    return import_extra("minari", "Minari", "minari")


def read(source: Any) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays`."""
    if isinstance(source, str):
        try:
            source = _minari().load_dataset(source.strip())
        except FileNotFoundError:
            raise NotFoundError(
                f"Minari has no dataset {source!r} on this machine. Fetch it with `minari "
                "download`, or point MINARI_DATASETS_PATH at its folder."
            ) from None
    episodes = list(source.iterate_episodes())
    if not episodes:
        raise DataError("This Minari dataset has no episodes.")

    def joined(parts: list[Any], rows: slice = slice(None)) -> Any:
        return columns.mapped(lambda *x: np.concatenate([np.asarray(y)[rows] for y in x]), *parts)

    found = {name: joined([getattr(x, name) for x in episodes]) for name in ("actions", "rewards")}
    found["terminated"] = joined([x.terminations for x in episodes]).astype(bool)
    found["truncated"] = joined([x.truncations for x in episodes]).astype(bool)
    last = np.cumsum([len(x.rewards) for x in episodes]) - 1
    found["truncated"][last] |= ~found["terminated"][last]
    masked = all(MASK in (x.infos or {}) for x in episodes)
    for side, rows in (("", slice(-1)), ("next_", slice(1, None))):
        found[f"{side}observations"] = joined([x.observations for x in episodes], rows)
        if masked:
            found[f"{side}action_masks"] = joined([x.infos[MASK] for x in episodes], rows)
    return found | {name: getattr(source, name) for name in ("observation_space", "action_space")}


def _episode(steps: Transitions, rows: np.ndarray) -> dict[str, Any]:
    dataset, task = steps.dataset, steps.task
    before, last = steps.frames(rows), steps.frames(rows[-1:], outcome=True)
    frames = {name: np.concatenate([before[name], last[name]]) for name in before}
    truncated = dataset.truncated[rows]
    truncated[-1] |= not dataset.terminated[rows[-1]]
    return {
        "observations": nesting.observations_of(task, frames),
        "actions": nesting.actions_of(task.actions, steps.raw_actions(rows)),
        "rewards": dataset.rewards[rows],
        "terminations": dataset.terminated[rows],
        "truncations": truncated,
        "infos": {} if dataset.action_masks is None else {MASK: frames[MASK].astype(np.int8)},
    }


def write(steps: Transitions, name: str, metadata: Mapping[str, Any]) -> Any:
    """A gap in the log becomes a truncation."""
    minari, task = _minari(), steps.task
    runs = np.split(np.arange(len(steps.dataset)), steps.dataset.starts[1:])
    buffers = [minari.data_collector.EpisodeBuffer(**_episode(steps, rows)) for rows in runs]
    spaces = {"observation_space": task.env_space, "action_space": task.actions.space}
    with warnings.catch_warnings():
        # It warns of each piece of metadata that is not given.
        warnings.filterwarnings("ignore", ".*(is set to None|is None|is not provided)")
        try:
            return minari.create_dataset_from_buffers(
                name, buffers, jpeg_encoding=False, **spaces, **metadata
            )
        except ValueError as error:
            raise StorageError(f"Minari cannot store {name!r}: {error}") from None
