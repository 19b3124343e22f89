"""Bringing an agent back from a checkpoint."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import pydantic
import tensorflow as tf

from tfagents_lite.agent import changing
from tfagents_lite.agent.agent import Agent
from tfagents_lite.agent.changing import ChangeRequest
from tfagents_lite.agent.saving import RunRecord
from tfagents_lite.agent.team import TEAM, Member, Team, Unsaved, opened
from tfagents_lite.algorithms import a2c, bandit, ddpg, dqn, iql, pgpe, ppo, sac, td3, xqc
from tfagents_lite.checkpoints import upgrade
from tfagents_lite.checkpoints.archive import (
    Archive,
    DamagedError,
    Lineage,
    Manifest,
    checkpoints_in,
)
from tfagents_lite.checkpoints.plain import from_json
from tfagents_lite.checkpoints.settings import decode_settings
from tfagents_lite.envs.maker import canonical_id
from tfagents_lite.envs.wrappers import ENV_SETTINGS
from tfagents_lite.errors import Error, FormatError, NotFoundError, SettingsError
from tfagents_lite.models import seeded
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import Best
from tfagents_lite.running.training_envs import EnvChanges, StoredEnv
from tfagents_lite.spaces.task import Task
from tfagents_lite.state import StateDict, StateMismatchError, Stored

_BUILT_IN = {
    f"tfagents_lite>{kind.__name__}": kind
    for kind in (
        *(a2c.A2C, bandit.Bandit, ddpg.DDPG, dqn.DQN, iql.IQL),
        *(pgpe.PGPE, ppo.PPO, sac.SAC, td3.TD3, xqc.XQC),
    )
}
# The memory that a load may use. It leaves room for new optimizer slots and rebuilt models.
_ALLOWED_PER_BYTE, _MIN_ALLOWED = 16, 32 * 2**20
_GIVE_MODELS = (
    "If a model subclass has constructor arguments, give it get_config, or pass the model to "
    "tfl.load again, as in tfl.load(path, q_network=...)."
)


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    custom_objects: Mapping[str, Any] | None = None,
    *,
    seed: int | None = None,
    replay: bool | None = None,
    **overrides: Any,
) -> Any:
    """Load an agent or a team, ready to act or to train on exactly where it stopped.

    Args:
        path: A checkpoint, a folder of them, or a run's folder. From a folder the newest
            one that is whole is taken.
        env: Needed to train or evaluate on an env that is not registered under an id. Another
            env with the same spaces fine-tunes the agent.
        custom_objects: Classes and functions by name, as for Keras, agent subclasses included.
        seed: As in `Agent.configure`.
        replay: As in `Agent.configure`.
        **overrides: Settings to change, as in `Agent.configure`, or models to give again.
            `env_kwargs` that hold only what could not be stored, such as secrets, join the rest.
            A team's go to each member that learns, and `members` gives its fixed ones again.
    """
    path, request = Path(path), changing.ChangeRequest(overrides, seed, replay)
    if not path.is_dir():
        return _load(path, env, custom_objects or {}, request)
    found = checkpoints_in(path) or checkpoints_in(path / "checkpoints")
    if not found:
        hint = " It is an export: use tfl.load_policy." if any(path.glob("**/card.json")) else ""
        raise NotFoundError(f"There is no checkpoint in {path}.{hint}")
    for (_, newest), (_, older) in zip(found, found[1:], strict=False):  # noqa: RUF007
        try:
            return _load(newest, env, custom_objects or {}, request)
        except DamagedError as error:
            warnings.warn(f"{error} Falling back to {older.name}.", stacklevel=2)
    return _load(found[-1][1], env, custom_objects or {}, request)


def _agent_class(name: str, custom_objects: Mapping[str, Any]) -> type[Agent]:
    short = name.rpartition(">")[2]
    kind = (
        _BUILT_IN.get(name)
        or custom_objects.get(short)
        or keras.saving.get_registered_object(name, custom_objects)
    )
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise FormatError(
            f"This checkpoint is of the agent class {short}. Register it with "
            "keras.saving.register_keras_serializable, or pass "
            f"custom_objects={{{short!r}: {short}}}."
        )
    return kind


def _registered(env_id: str | None) -> str | None:
    """The id, if it can be made without importing a module that the file names."""
    if env_id is not None and ":" not in env_id:
        with contextlib.suppress(Error):
            return canonical_id(env_id)
    return None


@contextlib.contextmanager
def _within_size_of(archive: Archive) -> Iterator[None]:
    """Refuse networks far larger than the file, which a damaged manifest could ask for."""
    left = _MIN_ALLOWED + _ALLOWED_PER_BYTE * archive.path.stat().st_size

    def create(proceed: Callable[..., Any], **arguments: Any) -> Any:
        nonlocal left
        if callable(arguments["initial_value"]) and arguments["shape"] is not None:
            left -= 4 * math.prod(arguments["shape"])
        if left < 0:
            raise StateMismatchError("its settings need larger networks than it holds")
        return proceed(**arguments)

    with tf.variable_creator_scope(create):
        yield


def _env_state(manifest: Manifest, path: Path) -> tuple[dict[str, Any], EnvChanges]:
    """The stored settings that shape the env, and what `agent.envs` had done to it."""
    try:
        settings = {name: from_json(manifest.settings.get(name)) for name in ENV_SETTINGS}
        values = {name: from_json(x) for name, x in manifest.env_attributes.items()}
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{path} has env settings that cannot be read: {error}.") from error
    return settings, EnvChanges(
        [("set", *pair) for pair in values.items()], {*manifest.env_changes}
    )


def _load(path: Path, env: Any, custom_objects: Mapping[str, Any], request: ChangeRequest) -> Any:
    with contextlib.closing(Archive(path)) as archive:
        archive.verify()
        manifest, state = archive.checked_manifest(), archive.state()
        rebuild = _team if manifest.agent == TEAM else _agent
        return rebuild(archive, manifest, state, env, custom_objects, request)


class _StoredMember(pydantic.BaseModel):
    pattern: str
    agents: tuple[str, ...]
    policy: Manifest | Literal["random"] | None


def _team(
    archive: Archive,
    manifest: Manifest,
    state: StateDict,
    env: Any,
    custom_objects: Mapping[str, Any],
    request: ChangeRequest,
) -> Team:
    try:
        entries = pydantic.TypeAdapter(list[_StoredMember]).validate_python(
            manifest.task.get("members")
        )
    except pydantic.ValidationError:
        raise DamagedError(f"{archive.path} is corrupt: its members cannot be read.") from None
    stored, changes = Stored(state, {}), dict(request.settings)
    fixed = {str(key): x for key, x in changes.pop("members", {}).items()}
    if unknown := fixed.keys() - {x.pattern for x in entries if not isinstance(x.policy, Manifest)}:
        raise SettingsError(f"This team has no fixed member {min(unknown)!r}.")
    seed, members = manifest.seed if request.seed is None else request.seed, []
    for index, entry in enumerate(entries):
        policy: Any = entry.policy or Unsaved(entry.pattern)
        if learns := isinstance(policy, Manifest):
            new_seed = None if seed == manifest.seed else derive_seed(seed, "member", index)
            own = ChangeRequest(changes, new_seed, request.replay)
            own_state = dict(stored.under(f"members/{index}").state)
            policy = _agent(archive, upgrade.manifest(policy), own_state, env, custom_objects, own)
        members.append(
            Member(entry.pattern, entry.agents, opened(fixed.get(entry.pattern, policy)), learns)
        )
    team = Team.__new__(Team)
    team._begin(env, members, seed, RunRecord(True, set(), lineage=Lineage(manifest.lineage)))
    team._trainer.requested, team.unscored_step = manifest.requested, manifest.unscored_step
    if not (
        team._envs.is_other
        or changes.keys() & ENV_SETTINGS
        or fixed.keys() - {x.pattern for x in entries if x.policy is None}
    ):
        team._trainer.saved = stored.under("running").arrays() if seed == manifest.seed else {}
        if manifest.best is not None:
            best = stored.under("best").arrays()
            weights = [best.get(name, np.array(x)) for name, x in team.named_weights().items()]
            team.best = Best(weights=weights, **dict(manifest.best))
    return team


def _agent(
    archive: Archive,
    manifest: Manifest,
    state: StateDict,
    env: Any,
    custom_objects: Mapping[str, Any],
    request: ChangeRequest,
) -> Agent:
    path = archive.path
    with contextlib.ExitStack() as undo:
        kind = _agent_class(manifest.agent, custom_objects)
        manifest.settings = upgrade.settings(manifest.settings, kind.Settings.model_fields)
        old, env_changes = _env_state(manifest, path)
        request = request.with_stored(old)
        lineage = Lineage(manifest.lineage)
        changed: set[str] = set()
        try:
            with _within_size_of(archive):
                settings, changed = _settings(kind, manifest, env, custom_objects, request, path)
                overridden = changing.overridden_kwargs(old["env_kwargs"], settings["env_kwargs"])
                stored_env = StoredEnv(
                    env,
                    Task.rebuild(upgrade.task(manifest.task)),
                    _registered(manifest.env_id),
                    manifest.env_name,
                    manifest.env_title,
                    manifest.env_identity,
                    env_changes.for_new_envs(overridden),
                    changed,
                    exact_resume_given="exact_resume" in request.settings,
                    may_normalize=upgrade.allowed_normalizers(manifest),
                )
                seed = manifest.seed if request.seed is None else request.seed
                agent = kind(stored_env, seed=seed, **settings)
            undo.callback(agent.close)
            altered = changing.alters_task(old, dict(agent.settings), changed)
            state = upgrade.state(state, agent._attributes().state(), manifest)
            changing.restore(agent, manifest, state, request, changed, env is not None, altered)
            agent._record.lineage = lineage
        except StateMismatchError as error:
            raise changing.blame_own_settings(kind, changed, error) or FormatError(
                f"{path} does not fit the rebuilt agent: {error}. {_GIVE_MODELS}"
            ) from None
        undo.pop_all()
    return agent


def _settings(
    kind: type[Agent],
    manifest: Manifest,
    env: Any,
    custom_objects: Mapping[str, Any],
    request: ChangeRequest,
    path: Path,
) -> tuple[dict[str, Any], set[str]]:
    """The arguments that rebuild the agent, and which of them differ from the stored ones."""
    stored = manifest.settings
    with seeded(0):
        kept = decode_settings(
            {k: v for k, v in stored.items() if k not in request.settings}, custom_objects
        )
    if isinstance(kept.get("env_kwargs"), dict):
        kept["env_kwargs"] = changing.needed_kwargs(kept["env_kwargs"], env)
    try:
        values = changing.merged_settings(
            kind.Settings, kind.__name__, stored, kept, request.settings
        )
        settings = kind.Settings.read(kind.__name__, values)
    except SettingsError as error:
        if error.problems.keys() & kept.keys():
            raise FormatError(f"{path} has settings that do not fit: {error}") from None
        raise
    changed = changing.changed_settings(settings, stored, kept)
    changing.refuse_fixed(settings, stored, changed)
    return values, changed
