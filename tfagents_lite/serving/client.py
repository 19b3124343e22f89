"""Acting with an exported policy, from a folder or through the REST API of TF Serving."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np

from tfagents_lite.envs.maker import EnvMaker, is_same_task
from tfagents_lite.envs.secrets import fill_in, gaps
from tfagents_lite.envs.wrappers import EnvRecipe
from tfagents_lite.errors import (
    FormatError,
    NotFoundError,
    ServerError,
    SettingsError,
    SpaceError,
    UsageError,
)
from tfagents_lite.running.evaluation import Evaluation
from tfagents_lite.running.playable import Choice, Playable
from tfagents_lite.serving.card import (
    LIKELIEST,
    SPACES,
    ExportSpec,
    env_kwargs_in,
    input_name,
    mask_name,
    memory_inputs,
    read_card,
    read_trained_rows,
    recipe_in,
    spec_in,
)
from tfagents_lite.serving.export import MODEL_FILES, versions_in
from tfagents_lite.serving.runtimes import (
    ConvertedRuntime,
    LiteRtRuntime,
    OnnxRuntime,
    SavedModelRuntime,
)
from tfagents_lite.serving.server import Server
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.description import identifiers
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.rows import TEXT
from tfagents_lite.spaces.task import NEXT_STATE, Arrays, Memory, Task, read_state, tensor_names
from tfagents_lite.values import whole_number

_CONVERTED = {MODEL_FILES["onnx"]: OnnxRuntime, MODEL_FILES["litert"]: LiteRtRuntime}


def _chance_in(details: Arrays, actions: Actions, sent: np.ndarray) -> np.ndarray | None:
    """Each action's probability, if the outputs of `details` tell it."""
    if not actions.discrete or "probabilities" not in details:
        return None
    table = details["probabilities"].reshape(len(sent), -1).astype(np.float64)
    index, inside = actions.encode_rows(sent.reshape(len(sent), -1))
    if "q_values" in details:  # Each combination of choices is one action.
        size, places = actions.joint_size, np.ravel_multi_index(index.T, actions.counts)[:, None]
    else:
        size, places = actions.mask_size, index + np.cumsum(actions.counts) - actions.counts
        if actions.binary:
            table = np.stack([1 - table, table], axis=-1).reshape(len(sent), -1)
    if table.shape[1] != size or not inside.all():
        return None
    return np.asarray(np.take_along_axis(table, places, axis=1).prod(axis=1))


class ExportedPolicy(Playable):
    """What `tfl.load_policy` returns. It is a context manager."""

    card: dict[str, Any] | None = None
    """The export's `card.json`, or None for a server, which does not hand it out."""
    _run: SavedModelRuntime | ConvertedRuntime | Server
    _declared: Actions | None

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        """The inputs that come from the observation and the mask."""
        raise NotImplementedError

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        """Any `kwargs` take the place of training's."""
        raise NotImplementedError

    def _act_from(
        self, observation: Any, mask: Any, deterministic: bool, given: Arrays
    ) -> tuple[Any, np.ndarray | None]:
        inputs = self._inputs(observation, mask, False) | self._context(given)
        outputs = self._choose(inputs, deterministic)
        return self._member(outputs), outputs.get(NEXT_STATE)

    def _context(self, given: Arrays) -> Arrays:
        """The inputs that do not come from the observation."""
        return memory_inputs(self._policy_memory(), given)

    def _is_stochastic(self) -> bool:
        return "sample" in self._run.signatures

    def _open_export(self, path: str | os.PathLike[str]) -> Playable:
        return load_policy(path)

    def _choose(self, inputs: Arrays, deterministic: bool) -> Arrays:
        if not deterministic and "sample" not in self._run.signatures:
            if isinstance(self._run, ConvertedRuntime):
                raise UsageError(
                    "ONNX and LiteRT exports cannot sample. Draw from what predict gives, or "
                    "export a stochastic policy with format='savedmodel'."
                )
            raise UsageError("This policy is deterministic, so it cannot sample.")
        best = LIKELIEST if LIKELIEST in self._run.signatures else "serving_default"
        return self._run(best if deterministic else "sample", inputs)

    def _sample(self, observation: Any, mask: Any, given: Arrays) -> Choice:
        inputs = self._inputs(observation, mask, False) | self._context(given)
        outputs = self._choose(inputs, False)
        if (chance := outputs.get("probability")) is None:
            details = self._run("details", inputs)
            actions = self._declared or self._guess_actions(details)
            coded = self._unlabelled(outputs)
            sent = actions.nesting.join(coded) if actions.nesting else coded["action"]
            chance = _chance_in(details, actions, sent)
        if chance is None:
            raise UsageError(
                "sample needs discrete actions whose probabilities the policy tells, and this "
                "one's does not. Use act(deterministic=False)."
            )
        return Choice(self._member(outputs), float(chance[0]))

    def _unlabelled(self, outputs: Arrays) -> Arrays:
        return outputs

    def _guess_actions(self, details: Arrays) -> Actions:
        """A server's lone choice is a Discrete, whose best action shows where it starts."""
        best, table = details.get("action"), details.get("probabilities")
        if best is None or table is None or best.ndim != 1 or "q_values" in details:
            raise UsageError(
                "sample needs discrete actions, and a server does not tell how these are laid "
                "out. Give load_policy their action_space, or use act(deterministic=False)."
            )
        return Actions(gymnasium.spaces.Discrete(table.size, start=best[0] - table.argmax()))

    def _probability(self, task: Task, fields: Arrays, sent: np.ndarray) -> np.ndarray | None:
        spec = self._spec_for(task)
        return _chance_in(self._run("details", spec.send(fields)), spec.task.actions, sent)

    def _member(self, outputs: Arrays) -> Any:
        """The action in the first row of a signature's outputs."""
        raise NotImplementedError

    def predict(
        self,
        observations: Any,
        action_mask: Any = None,
        *,
        state: Any = None,
        reward: Any = None,
        agent_id: Any = None,
    ) -> dict[str, np.ndarray]:
        """The outputs of the `details` signature, as `Agent.predict` gives them."""
        inputs, memory = self._inputs(observations, action_mask, True), self._policy_memory()
        rows = len(next(iter(inputs.values())))
        given = read_state(memory, state, reward, rows) | self._identified(agent_id, rows)
        return self._run("details", inputs | self._context(given))

    def _spec_for(self, task: Task) -> ExportSpec:
        return ExportSpec(task, self._policy_memory())

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> Arrays:
        spec = self._spec_for(task)
        return spec.receive(self._choose(spec.send(fields), draw is None))

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        deterministic: bool | None = None,
        options: Mapping[str, Any] | None = None,
        wrappers: Any = None,
        opponent: Any = None,
    ) -> Evaluation:
        """Score the policy as `Agent.evaluate` does; one seed gives both the same episodes.

        For the env that a folder's policy was trained on, `env_kwargs` defaults to training's.
        An export lacks those that are not plain data, and text for your own env: pass just them,
        and the others are kept. The same holds for `options`. Training's `wrappers` apply too,
        and must be given again if any is your own. Samples ignore `seed`.
        """
        where = self._env_for(env, {}, env_kwargs, options=options, wrappers=wrappers)
        with self._evaluator(*where, opponent) as evaluator:
            return evaluator.run(episodes, seed, max_steps, deterministic)

    def close(self) -> None:
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping | tuple):
        for key in sorted(value, key=str) if isinstance(value, Mapping) else range(len(value)):
            yield from _leaves(value[key], (*path, key))
    else:
        yield path, value


def _plain(action: np.ndarray) -> Any:
    return int(action) if action.ndim == 0 and action.dtype.kind == "i" else np.asarray(action)


class ServedPolicy(ExportedPolicy):
    """A server tells only its inputs' names and shapes, so the nesting is read off the caller's."""

    _run: Server

    def __init__(self, server: Server, action_space: gymnasium.Space | None) -> None:
        self._run, self._parts = server, [x for x in server.outputs if x.startswith("action")]
        self._declared = None if action_space is None else self._fitting(Actions(action_space))
        self._wanted, self._memory = dict(server.inputs), None
        if NEXT_STATE in server.outputs:
            size, reward = self._wanted.pop("state")[1][0], self._wanted.pop("reward", None)
            self._memory = Memory(size, reward is not None)

    def _policy_memory(self) -> Memory | None:
        return self._memory

    def _names(self, paths: list[Any]) -> list[str]:
        return [input_name(name, self._memory is not None) for name in tensor_names(paths)]

    def _fitting(self, actions: Actions) -> Actions:
        names = [part.name for part in actions.nesting.parts] if actions.nesting else ["action"]
        if sorted(names) != sorted(self._parts):
            raise SpaceError(f"The served policy gives {self._parts}, not {actions.space}.")
        return actions

    def _member(self, outputs: Arrays) -> Any:
        if (actions := self._declared) is not None:
            row = (actions.nesting.join(outputs) if actions.nesting else outputs["action"])[0]
            actions.encode(actions.member(row))  # Raises if it is of another space.
            return actions.member(row)
        parts = {name.removeprefix("action_"): _plain(outputs[name][0]) for name in self._parts}
        if parts.keys() == set(map(str, range(len(parts)))):
            return tuple(parts[str(index)] for index in range(len(parts)))
        return parts["action"] if self._parts == ["action"] else parts

    def _mask_input(self, path: tuple[Any, ...]) -> str:
        """The input for a piece of a mask: that of its part of the action, if it has its own."""
        outputs = (identifiers([("action", *path[:end])])[0] for end in range(len(path), 0, -1))
        return next((name for name in map(mask_name, outputs) if name in self._wanted), MASK)

    def _masks(self, mask: Any, batched: bool) -> dict[str, Any]:
        """A mask, which may come in pieces, as one array per input."""
        if not (
            isinstance(mask, Mapping) or (isinstance(mask, tuple) and not np.isscalar(mask[0]))
        ):
            return {MASK: mask}
        found: dict[str, list[np.ndarray]] = {}
        for path, x in _leaves(mask):
            if x is not None:
                flags = np.reshape(x, (len(x), -1) if batched else -1)
                found.setdefault(self._mask_input(path), []).append(flags)
        return {name: np.hstack(pieces) for name, pieces in found.items()}

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        wanted = self._wanted
        seen = {name for name in wanted if name.partition("__")[0] != MASK}
        lone = seen == {"observation"} and not isinstance(observation, Mapping)
        leaves = {(): observation} if lone else dict(_leaves(observation))
        paths = [path for path in leaves if path[:1] != (MASK,)]
        given = {name: leaves[path] for name, path in zip(self._names(paths), paths, strict=True)}
        if mask is None and isinstance(observation, Mapping):
            mask = observation.get(MASK)
        if mask is not None:
            given |= self._masks(mask, batched)
        if given.keys() != wanted.keys():
            raise SpaceError(f"The served policy takes {sorted(wanted)}, not {sorted(given)}.")
        inputs = {}
        for name, (dtype, shape) in wanted.items():
            values = np.asarray(given[name]) if batched else np.asarray(given[name])[None]
            if values.shape[1:] != shape or not values.ndim:
                raise SpaceError(f"Each {name} must have shape {shape}, not {values.shape[1:]}.")
            with np.errstate(invalid="ignore"):
                inputs[name] = values.astype(dtype)
            if dtype.kind != "f" and (inputs[name] != values).any():
                raise SpaceError(f"{name} holds values that are not {dtype}.")
        return inputs

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> Arrays:
        self._fitting(task.actions)
        results = super()._actions(task, fields, draw)
        actions = results["action"]
        for action in map(task.actions.member, actions) if task.actions.nesting else actions:
            task.actions.encode(action)  # Raises if the model was made for another action space.
        return results

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        maker = EnvMaker(env, {**(kwargs or {}), **extra}, EnvRecipe().overridden(**shaping))
        if maker.survey is not None:
            return maker, maker.task(1)
        wanted = {name: shape for name, (_, shape) in self._wanted.items()}
        if isinstance(space := maker.spaces[0], gymnasium.spaces.Dict):
            # Training may have left some keys out.
            names = {key: self._names([(key,)])[0] for key in space}
            keys = [
                k
                for k, name in names.items()
                if any(f"{x}_".startswith(f"{name}_") for x in wanted)
            ]
            maker.recipe = dataclasses.replace(maker.recipe, observation_keys=keys or None)
        stacks = {shape[0] for shape in wanted.values() if shape}
        for task in map(maker.task, sorted({1, *stacks})):
            if task.actions.nesting:
                task.actions.nesting.sorted_masks = MASK in wanted
            if {
                name: x.shape for name, x in ExportSpec(task, self._memory).fields.items()
            } == wanted:
                return maker, task
        maker.close()
        raise SpaceError(f"The served policy takes {wanted}, which {maker.name} does not give.")


class _DescribedPolicy(ExportedPolicy):
    """An export whose spaces are known."""

    def __init__(self, spec: ExportSpec) -> None:
        self._spec, self._task, self._declared = spec, spec.task, spec.task.actions

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        if mask is not None and not self._task.masked:
            raise SpaceError(
                "This policy was trained without action masks, so its export takes none."
            )
        fields, rows = self._task.read(observation, mask, batched), self._task.rows
        # The graph looks the raw values up, since a server's next version may know more of them.
        return self._spec.send_observation(
            fields, rows.read(observation, batched) if rows else None
        )

    def _context(self, given: Arrays) -> Arrays:
        return self._spec.send_context(given)

    def _unlabelled(self, outputs: Arrays) -> Arrays:
        return self._spec.unlabelled(outputs)

    def _own_task(self) -> Task:
        return self._task

    def _spec_for(self, task: Task) -> ExportSpec:
        """The export's own, since the env's Dict action may list its keys in another order."""
        return self._spec

    def _policy_memory(self) -> Memory | None:
        return self._spec.memory

    def _member(self, outputs: Arrays) -> Any:
        if self._task.rows:
            return self._task.rows.first_label(outputs)
        return self._task.actions.member(self._spec.receive(outputs)["action"][0])


class _DescribedServer(_DescribedPolicy):
    """A served policy of a table or a game, which tells its spaces in a signature."""

    def __init__(self, server: Server) -> None:
        self._run = server
        row = {
            name: np.full((1, *shape), "" if dtype == TEXT else 0, dtype)
            for name, (dtype, shape) in server.inputs.items()
        }
        try:
            super().__init__(spec_in(json.loads(server(SPACES, row)[SPACES][0])))
        except (LookupError, TypeError, ValueError, FormatError) as error:
            raise ServerError(f"{server.url} does not describe its spaces: {error}") from error

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        recipe = EnvRecipe().overridden(**shaping)
        return EnvMaker(env, {**(kwargs or {}), **extra}, recipe), self._task


class _FolderPolicy(_DescribedPolicy):
    card: dict[str, Any]

    def __init__(self, model: Path) -> None:
        version = model.parent
        self.card, spec = read_card(version)
        super().__init__(spec)
        self._trained_rows = read_trained_rows(version)
        converted = _CONVERTED.get(model.name)
        self._run = converted(model) if converted else SavedModelRuntime(version)
        if not self._run.fits(self._spec):
            self.close()
            raise FormatError(f"The spaces in the card of {version} do not fit its model.")

    def trained_rows(self) -> np.ndarray:
        """For tools such as `tfl.estimate_return`: sorted hashes of the rows it learnt from."""
        return self._trained_rows

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        same = is_same_task(env, self.card["env_maker"])
        trained, recipe = env_kwargs_in(self.card) if same else {}, recipe_in(self.card)
        recipe = recipe.overridden(None if same else {}).overridden(**shaping)
        if kwargs is None:
            kwargs = trained
        elif not isinstance(kwargs, Mapping):
            raise SettingsError(f"env_kwargs must be a dict, not {type(kwargs).__name__}.")
        elif gaps(trained):
            kwargs = fill_in(trained, kwargs)
        # The command line passes the user's kwargs as `extra`, beside any render_mode.
        kwargs = fill_in(kwargs, extra) if extra.keys() - {"render_mode"} else {**kwargs, **extra}
        return EnvMaker(env, kwargs, recipe), self._task


def _model_in(folder: Path) -> Path | None:
    return next((folder / x for x in MODEL_FILES.values() if (folder / x).is_file()), None)


def _find_model(path: Path) -> Path:
    if path.name in MODEL_FILES.values() and path.is_file():
        return path
    for folder in (path, path / "savedmodel"):
        if model := _model_in(folder):
            return model
        # The highest number, as a server would choose.
        if folder.is_dir() and (found := versions_in(folder)):
            if model := _model_in(found[-1][1]):
                return model
            raise NotFoundError(
                f"The newest version, {found[-1][1]}, is not a SavedModel, and has no "
                "model.onnx or model.tflite."
            )
    if path.suffix in (".onnx", ".tflite") and path.is_file():
        raise NotFoundError(
            f"{path} is not as it was exported. Name it model{path.suffix}, with assets.extra "
            "beside it."
        )
    hint = (
        " For a checkpoint, use tfl.load." if path.is_file() or any(path.glob("**/*.tfl")) else ""
    )
    raise NotFoundError(f"There is no exported policy at {path}.{hint}")


def load_policy(
    path_or_url: str | os.PathLike[str],
    *,
    timeout: float = 10.0,
    retries: int = 3,
    action_space: gymnasium.Space | None = None,
) -> ExportedPolicy:
    """Open an exported or served policy.

    Args:
        path_or_url: What `export` returned, in any format; a version folder; a base or run
            folder, whose newest version is taken; or a TF Serving address
            such as `http://localhost:8501/v1/models/cartpole`.
        timeout: How many seconds to wait for a server to connect, and then to answer.
        retries: How often to ask a server again after a time-out or a passing failure.
        action_space: For a server, which tells only the names of a Dict or Tuple action's parts.
            Without it, `act` gives them in one flat dict or tuple.
    """
    if isinstance(path_or_url, str) and "://" in path_or_url:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise SettingsError(f"timeout must be above 0 seconds, not {timeout!r}.")
        server = Server(path_or_url, timeout, whole_number("retries", retries, minimum=0))
        if SPACES not in server.signatures:
            return ServedPolicy(server, action_space)
        if action_space is not None:
            raise SettingsError("This server tells its own spaces, so give no action_space.")
        return _DescribedServer(server)
    if action_space is not None:
        raise SettingsError("action_space is for a server. An export on disk knows its own.")
    return _FolderPolicy(_find_model(Path(path_or_url)))
