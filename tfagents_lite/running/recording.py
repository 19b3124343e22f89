"""Episodes as pictures."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.pools import SerialPool
from tfagents_lite.errors import EnvError, SettingsError
from tfagents_lite.files import atomic_write
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import ENDLESS_AFTER, Acting, draws_for, require_same_task
from tfagents_lite.spaces.task import MemoryStates, Task

# Browsers slow down a GIF whose frames are shorter than 20 ms.
_MOST_GIF_FPS = 50
_WIDEST_GIF = 480


def renderable(
    make: Callable[[Any, dict[str, Any]], tuple[EnvMaker, Task]], env: Any, mode: str
) -> tuple[EnvMaker, Task]:
    """Call `make(env, kwargs)` so that its env draws itself. A twin is drawn by its original."""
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

    def __init__(self, maker: EnvMaker, task: Task, mode: str, acting: Acting) -> None:
        self._maker, self._mode, self._acting = maker, mode, acting
        task = require_same_task(task, maker)
        pool = maker.pool(1)
        if maker.render_mode != mode or not isinstance(pool, SerialPool) or pool.size != 1:
            pool.close()
            raise EnvError(
                f"To be shown, {maker.name} must be one Gymnasium env with render_mode={mode!r}."
            )
        self._envs, self._env = Envs(pool, task), pool.steppers[0].env
        self.fps = float(self._env.metadata.get("render_fps") or 30) / (4 if maker.atari else 1)
        self.returns: list[float] = []

    def frames(
        self, episodes: int, seed: int, max_steps: int | None = None, deterministic: bool = True
    ) -> Iterator[Any]:
        """Play, and yield a picture before each step. `returns` has each episode's so far."""
        self.returns, draws = [], draws_for(seed, deterministic)
        for episode in range(episodes):
            self._envs.start([derive_seed(seed, "evaluate", episode)])
            self.returns.append(0.0)
            states, reward = MemoryStates(self._acting.memory, 1), 0.0
            for _ in range(max_steps or self._maker.time_limit or ENDLESS_AFTER):
                yield self._env.render() if self._mode == "rgb_array" else None
                state = states.field(np.array([reward], np.float32), np.zeros(1, np.float32))
                results = self._acting.act(self._envs.observation | state, next(draws))
                ((reward, *flags),) = self._envs.step([0], states.keep(results)["action"])
                self.returns[-1] += reward
                if any(flags):
                    break

    def close(self) -> None:
        self._envs.pool.close()
        self._maker.close()


def to_gif(frames: Iterable[np.ndarray], fps: float) -> bytes:
    stride = int(np.ceil(fps / _MOST_GIF_FPS * 2))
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
