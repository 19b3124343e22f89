"""Recording episodes, as a dataset or as pictures."""

import contextlib
import copy
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.games.turns import moves_at_once
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.playing import Observed, play_episodes
from tfagents_lite.envs.pools import SerialPool
from tfagents_lite.errors import EnvError, SettingsError
from tfagents_lite.experience import tables
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.transitions import arguments_of, observations_of
from tfagents_lite.files import atomic_write
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import (
    DEFAULT_MAX_STEPS,
    PARALLEL_EPISODES,
    Acting,
    Chooser,
    Evaluator,
    require_same_task,
)
from tfagents_lite.running.games.scoring import GameEvaluator
from tfagents_lite.running.reports import EpisodeProgress, to_stderr
from tfagents_lite.spaces.fields import MASK, InfoColumn
from tfagents_lite.spaces.task import Arrays, Task, random_actions
from tfagents_lite.values import read_seed, whole_number

# Browsers slow down a GIF whose frames are shorter than 20 ms.
_MAX_GIF_FPS = 50
_WIDEST_GIF = 480


def acting_by(rule: Callable[..., Any], task: Task) -> Acting:
    """A function of one raw observation, and of `action_mask` if that comes beside it.

    With a schema it gets a row as a dict, with None for a blank, and gives a label.
    """

    def observations(fields: Arrays) -> list[Any]:
        if task.rows:
            return task.rows.as_dicts(fields)
        batch, rows = observations_of(task, fields), range(len(fields[task.inputs[0].name]))
        return [tables.mapped(functools.partial(_copied_row, row), batch) for row in rows]

    def act(fields: Arrays, draw: int | None) -> Arrays:
        seen = observations(fields)
        if task.masked and task.mask is not None and not task.mask.in_observation:
            masks = map(task.actions.given_mask, fields[MASK].astype(np.int8))
            chosen = (rule(x, action_mask=mask) for x, mask in zip(seen, masks, strict=True))
        else:
            chosen = (rule(x) for x in seen)
        if task.rows:
            return {"action": task.rows.actions_of(list(map(copy.copy, chosen)))}
        return {"action": np.array(list(map(task.actions.sent_row, chosen)))}

    return Acting(act, None)


def _copied_row(row: int, column: np.ndarray) -> Any:
    return column[row].copy()


def _random_chance(task: Task, fields: Arrays) -> Any:
    """The chance that `random_actions` gives any one legal action of each row."""
    assert task.mask is not None
    legal = task.mask.counts
    if MASK in fields:
        legal = np.add.reduceat(fields[MASK] > 0, task.mask.offsets, axis=1, dtype=int)
    return np.prod(1 / legal, axis=-1)


class RecordOptions(NamedTuple):
    """The arguments of `record`, and the columns to store with each step."""

    episodes: int
    seed: int | None
    max_steps: int | None
    epsilon: float
    deterministic: bool
    info_columns: Mapping[str, InfoColumn]
    actor_columns: Callable[[Arrays, np.ndarray], Arrays] | None = None
    """From the policy's fields and the actions that the envs got."""


def number_columns(info_keys: Sequence[str]) -> dict[str, InfoColumn]:
    return dict.fromkeys([info_keys] if isinstance(info_keys, str) else info_keys, InfoColumn())


def record_dataset(
    maker: EnvMaker,
    task: Task,
    acting: Acting | None,
    options: RecordOptions,
    max_envs: int = PARALLEL_EPISODES,
) -> Dataset:
    """Play episodes, up to `max_envs` at a time. Without `acting` the actions are random."""
    episodes, epsilon = whole_number("episodes", options.episodes), options.epsilon
    seed = read_seed(options.seed)
    if not (isinstance(epsilon, int | float) and 0 <= epsilon <= 1):
        raise SettingsError(f"epsilon must be from 0 to 1, not {epsilon!r}.")
    limit = options.max_steps
    limit = whole_number(
        "max_steps", maker.time_limit or DEFAULT_MAX_STEPS if limit is None else limit
    )
    size = maker.fixed_size or min(episodes, max_envs)
    random = np.random.default_rng(derive_seed(seed, "record"))
    policy = acting and Chooser(acting, size, seed, options.deterministic)
    log: list[dict[str, Any]] = []

    def chance_of(actions: np.ndarray, chosen: np.ndarray, seen: Observed) -> Any:
        """The probability of each action, or NaN where it is not known."""
        if not task.actions.discrete:
            return np.nan
        at_random = _random_chance(task, seen.observation)
        if acting is None or policy is None or epsilon == 1:
            return at_random
        if acting.probability is None and not epsilon:
            return np.nan  # A function may be random inside.
        own: Any = (actions == chosen).reshape(size, -1).all(axis=1)
        if acting.probability is not None and not options.deterministic:
            own = acting.probability(policy.fields, actions)
        return np.nan if own is None else epsilon * at_random + (1 - epsilon) * own.astype(float)

    def choose(seen: Observed) -> np.ndarray:
        chosen = actions = random_actions(task, seen.observation, random)
        if policy is not None:
            chosen = policy(seen)
            by_policy = random.random(size) >= epsilon
            actions[by_policy] = chosen[by_policy]
        rows = np.flatnonzero(seen.playing)
        log.append({"rows": rows, "episode": seen.episode[rows], "sent": actions[rows]})
        log[-1]["before"] = {name: x[rows] for name, x in seen.observation.items()}
        log[-1]["chance"] = np.broadcast_to(chance_of(actions, chosen, seen), size)[rows]
        log[-1]["extras"] = {}
        if policy is not None and options.actor_columns is not None:
            columns = options.actor_columns(policy.fields, actions)
            log[-1]["extras"] = {name: x[rows] for name, x in columns.items()}
        return actions

    def note(outcomes: Mapping[int, tuple[float, bool, bool]]) -> None:
        rows = log[-1]["rows"]
        log[-1]["outcome"] = np.array([outcomes[row] for row in rows])
        log[-1]["after"] = {name: x[rows] for name, x in envs.observation.items()}
        log[-1]["extras"] |= {name: x[rows] for name, x in envs.columns.items()}

    with contextlib.closing(maker), contextlib.closing(maker.pool(size)) as pool:
        envs, progress = Envs(pool, task), EpisodeProgress("recording", episodes, to_stderr)
        envs.read_columns(options.info_columns)
        seeds = [derive_seed(seed, "record", episode) for episode in range(episodes)]
        lengths = play_episodes(envs, choose, seeds, limit, lambda: False, progress, note)[1]
    order = np.argsort(np.concatenate([x["episode"] for x in log]), kind="stable")
    steps = tables.mapped(lambda *x: np.concatenate(x)[order], *log)
    rewards, terminated, truncated = steps["outcome"].T
    last = np.cumsum(lengths) - 1
    truncated[last] = np.maximum(truncated[last], 1 - terminated[last])
    return Dataset.from_arrays(
        rewards=rewards.copy(),
        terminated=terminated,
        truncated=truncated,
        extras=steps["extras"],
        probabilities=np.minimum(steps["chance"], 1) if (steps["chance"] > 0).all() else None,
        **arguments_of(task, steps["before"], steps["sent"], steps["after"]),
    )


@runtime_checkable
class RecordsItself(Protocol):
    """An agent or an export."""

    @property
    def evaluator(self) -> Callable[..., Evaluator]: ...

    @property
    def record(self) -> Callable[..., Dataset]: ...


def record(
    policy: RecordsItself | Callable[..., Any] | None,
    env: Any,
    episodes: int,
    seed: int | None = None,
    max_steps: int | None = None,
    epsilon: float = 0.0,
    env_kwargs: Mapping[str, Any] | None = None,
    info_keys: Sequence[str] = (),
) -> Dataset:
    """Play any policy, and return its steps.

    Discrete actions come with their `probabilities`, but a function's only if `epsilon` is set.

    Args:
        policy: An agent, an export, None for random actions, or a function from one raw
            observation to an action. Where masks come beside it, that also gets `action_mask`.
        env: As for an agent.
        episodes: How many to play.
        seed: Determines the episodes and the random actions.
        max_steps: Cuts each episode, as in `Agent.evaluate`.
        epsilon: The share of steps that take a random legal action instead.
        env_kwargs: Arguments for the env.
        info_keys: Numbers in each step's `info` to keep, as the dataset's `extras`.
    """
    if isinstance(policy, RecordsItself):
        return policy.record(episodes, env, seed, max_steps, True, epsilon, env_kwargs, info_keys)
    if not (policy is None or callable(policy)):
        raise SettingsError(
            f"Cannot record {policy!r:.60}: give an agent, an export or a function."
        )
    maker = EnvMaker(env, env_kwargs)
    if policy is not None and (maker.fixed_size or 1) > 1:
        raise SettingsError("A function acts in one env at a time, so it takes no vector env.")
    maker.refuse_games("record")
    task = maker.task(1)
    acting = None if policy is None else acting_by(policy, task)
    options = RecordOptions(episodes, seed, max_steps, epsilon, True, number_columns(info_keys))
    return record_dataset(maker, task, acting, options, max_envs=1)


def renderable(
    make: Callable[[Any, dict[str, Any]], tuple[EnvMaker, Task]], env: Any, mode: str
) -> tuple[EnvMaker, Task]:
    """Call `make(env, kwargs)` for an env that renders. A twin is replaced by its original."""
    if isinstance(env, str):
        name = env.strip()
        return make(name[3:] if name.lower().startswith("tf/") else name, {"render_mode": mode})
    maker, task = make(env, {})
    if maker.id is None and (maker.factory is None or maker.render_mode == mode):
        return maker, task
    maker.close()
    try:
        return make(env, {"render_mode": mode})
    except TypeError as error:
        raise EnvError(
            f"The function that makes {maker.name} must take render_mode={mode!r}."
        ) from error


class Recorder:
    """One env in which a policy is watched. Close it when you are done."""

    fps: float
    returns: list[float]

    def frames(
        self,
        episodes: int,
        seed: int,
        max_steps: int | None = None,
        deterministic: bool | None = None,
    ) -> Iterator[Any]:
        """Play, and yield a picture before each step. `returns` has each episode's so far."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class EnvRecorder(Recorder):
    """A Gymnasium env."""

    def __init__(self, maker: EnvMaker, task: Task, mode: str, acting: Acting) -> None:
        self._maker, self._mode, self._acting = maker, mode, acting
        task = require_same_task(task, maker)
        pool = maker.pool(1)
        if maker.render_mode != mode or not isinstance(pool, SerialPool) or pool.size != 1:
            pool.close()
            raise EnvError(
                f"To be shown, {maker.name} must be one Gymnasium env with render_mode={mode!r}."
            )
        self._envs, self._env = Envs(pool, task), pool.envs[0]
        self.fps = float(self._env.metadata.get("render_fps") or 30) / (4 if maker.atari else 1)
        self.returns = []

    def frames(
        self,
        episodes: int,
        seed: int,
        max_steps: int | None = None,
        deterministic: bool | None = None,
    ) -> Iterator[Any]:
        self.returns, choose = [], Chooser(self._acting, 1, seed, deterministic)
        for episode in range(episodes):
            self._envs.start([derive_seed(seed, "evaluate", episode)])
            self.returns.append(0.0)
            reward = 0.0
            for step in range(max_steps or self._maker.time_limit or DEFAULT_MAX_STEPS):
                yield self._env.render() if self._mode == "rgb_array" else None
                last = np.array([[reward], [step == 0]], np.float32)
                seen = Observed(
                    self._envs.observation, np.array([episode]), np.array([True]), *last
                )
                ((reward, *flags),) = self._envs.step([0], choose(seen))
                self.returns[-1] += reward
                if any(flags):
                    break

    def close(self) -> None:
        self._envs.pool.close()
        self._maker.close()


class GameRecorder(Recorder):
    """A PettingZoo env, in which a policy meets those that it is scored with."""

    def __init__(self, maker: EnvMaker, evaluator: GameEvaluator, mode: str) -> None:
        self._evaluator, self._mode, self.returns = evaluator, mode, []
        metadata = maker.local_env().metadata
        if maker.render_mode != mode:
            evaluator.close()
            raise EnvError(f"To be shown, {maker.title} must have render_mode={mode!r}.")
        # Where all agents move at once, a round of turns shows one picture.
        together = moves_at_once(maker.local_env())
        self._stride = len(maker.survey.agents) if together and maker.survey else 1
        self.fps = float(metadata.get("render_fps") or 30)

    def frames(
        self,
        episodes: int,
        seed: int,
        max_steps: int | None = None,
        deterministic: bool | None = None,
    ) -> Iterator[Any]:
        self.returns = []
        for episode in range(episodes):
            self.returns.append(0.0)
            turns = self._evaluator.shown(episode, seed, deterministic)
            for step, (env, self.returns[-1]) in zip(
                range(max_steps or DEFAULT_MAX_STEPS), turns, strict=False
            ):
                if step % self._stride == 0:
                    yield env.render() if self._mode == "rgb_array" else None

    def close(self) -> None:
        self._evaluator.close()


def to_gif(frames: Iterable[np.ndarray], fps: float) -> bytes:
    stride = int(np.ceil(fps / _MAX_GIF_FPS * 2))
    images = []
    for index, frame in enumerate(frames):
        if index % stride == 0:
            image = Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
            image.thumbnail((_WIDEST_GIF, _WIDEST_GIF))
            images.append(image.quantize(128, Image.Quantize.FASTOCTREE))
    file = io.BytesIO()
    duration = round(1000 * stride / fps)
    images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=duration, loop=0)
    return file.getvalue()


def require_video_name(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise SettingsError(f"Cannot record to {path.name}: end the name in .gif or .mp4.")


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    if path.suffix.lower() == ".gif":
        content = to_gif(frames, fps)
    else:
        import imageio.v2 as imageio

        buffer = io.BytesIO()
        writer = imageio.get_writer(buffer, format="mp4", fps=fps, macro_block_size=2)
        with contextlib.closing(writer):
            for frame in frames:
                writer.append_data(frame)
        content = buffer.getvalue()
    with atomic_write(path) as file:
        file.write(content)
