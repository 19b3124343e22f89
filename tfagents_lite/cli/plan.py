"""A run's plan, merged from a preset, a file and the arguments, and stored without secrets."""

import contextlib
import dataclasses
import difflib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import pydantic
import tomli_w
from pydantic import BeforeValidator

from tfagents_lite.agent import presets
from tfagents_lite.checkpoints import upgrade
from tfagents_lite.cli.names import imports_code
from tfagents_lite.cli.settings_file import (
    FORMAT_VERSION,
    TABLES,
    SettingsFile,
    from_toml_values,
    to_toml_values,
    toml_text,
)
from tfagents_lite.cli.tables import COLUMN_KEYS, column_names, is_table, require_columns
from tfagents_lite.envs.secrets import (
    SECRET,
    Unsaved,
    fill_in,
    gaps,
    is_secret,
    redacted,
    without_secrets,
)
from tfagents_lite.envs.wrappers import checked_wrappers
from tfagents_lite.errors import Error, SettingsError
from tfagents_lite.files import atomic_write
from tfagents_lite.values import (
    Count,
    Flag,
    Real,
    cause_of,
    parse_number,
    parse_whole,
)

_DEFAULT_STEPS = 100_000
_TABLE_DEFAULTS = {"steps": 20_000, "hold_out": 0.2}
# Without an env nothing is evaluated, so these could not take effect.
_NEED_ENV = ("eval_every", "eval_episodes", "stop_at", "video", "sample", "best_by", "info_keys")
# Read here, since `tfagents_lite.schedules` would import TensorFlow before the process is set up.
_SCHEDULE = re.compile(r"(?i)\s*+((?:linear|exponential)\s*+\([^,]*+,([^,]*+)),([^,)]*+)\)\s*+")
# A shorter secret is not scrubbed from messages, since it would match ordinary text.
_SHORTEST_SECRET = 4


def agent_name(text: Any) -> str:
    name, known = str(text).strip().upper(), {agent.upper(): agent for agent in presets.AGENTS}
    if name not in known:
        close = [known[x] for x in difflib.get_close_matches(name, known, 1)]
        hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(presets.AGENTS)}."
        raise SettingsError(f"There is no agent {str(text)!r}. {hint}")
    return known[name]


def _info_keys(value: Any) -> list[str]:
    """Text is a list with commas. A key that itself has a comma goes in a real list."""
    if isinstance(value, str):
        text = value.strip()
        text = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
        value = [key for part in re.split("[,;]", text) if (key := part.strip().strip("\"'"))]
    keys = value if isinstance(value, list) else [value]
    if any(key is None or isinstance(key, list | dict) for key in keys):
        raise ValueError('expected a list such as ["a", "b"]')
    return [str(key) for key in keys]


def _columns(value: Any) -> list[str]:
    """A list without its quotes, as in `[age, region]`, arrives as text."""
    listed = isinstance(value, str) and value[:1] + value[-1:] == "[]"
    return column_names(value[1:-1] if listed else value)


def _tag(value: Any) -> str:
    return str(value).strip().lower().removeprefix("eval/")


_Text = Annotated[str, BeforeValidator(lambda value: str(value).strip())]
_Names = Annotated[list[str], BeforeValidator(_columns)]
_Seed = Annotated[int, pydantic.Field(ge=0), BeforeValidator(parse_whole)]


def _run_value(name: str, value: Any) -> Any:
    """Check a value by the type of its field in `Plan`."""
    field = next(field for field in dataclasses.fields(Plan) if field.name == name)
    if field.default is None and str(value).strip().lower() in ("none", "null"):
        return None
    try:
        return pydantic.TypeAdapter(cast(Any, field.type)).validate_python(value)
    except pydantic.ValidationError as error:
        raise SettingsError(f"{name}={value!r:.80}: {cause_of(error.errors()[0])}.") from None


@dataclasses.dataclass
class Plan:
    agent: Annotated[str, BeforeValidator(agent_name)]
    env: _Text = ""
    steps: Count = _DEFAULT_STEPS
    seed: _Seed | None = None
    eval_every: Count | None = None
    eval_episodes: Count = 20
    checkpoint_every: Count | None = None
    stop_at: Real | None = None
    video: Flag = False
    sample: Flag = False
    best_by: Annotated[
        Literal["return", "success", "length", "return_std"], BeforeValidator(_tag)
    ] = "return"
    data: _Text | None = None
    imitate: Flag = False
    # A column may be called "none", so it is empty text that stands for no column.
    observation: _Names = dataclasses.field(default_factory=list)
    action: _Names = dataclasses.field(default_factory=list)
    reward: _Text = ""
    episode: _Text = ""
    time: _Text = ""
    terminated: _Text = ""
    probability: _Text = ""
    categories: _Names = dataclasses.field(default_factory=list)
    action_space: _Text = ""
    decimal: _Text = ""
    time_format: _Text = ""
    hold_out: Annotated[Real, pydantic.Field(ge=0, lt=1)] | None = None
    hold_out_by: Annotated[Literal["random", "time"], BeforeValidator(_tag)] | None = None
    info_keys: Annotated[list[str], BeforeValidator(_info_keys)] = dataclasses.field(
        default_factory=list
    )
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Settings that a file leaves out get the defaults of the release with this format.
    format_version: int = FORMAT_VERSION
    # The fields from here on are not written to a file.
    preset: bool = False
    given: frozenset[str] = frozenset()
    # The file and line of each value that came from a settings file.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    # The original text of each schedule that was stretched to `steps`.
    unstretched: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def gather(
        cls,
        config: SettingsFile | None,
        given: Mapping[str, Any],
        use_preset: bool,
        resuming: bool = False,
    ) -> "Plan":
        """`given` wins over the file, and the file over the preset.

        When `resuming`, a setting that the file leaves out is the checkpoint's to decide.
        """
        stored = dict(config.values) if config else {}
        if recorded := config is not None and config.is_record:
            stored = upgrade.record(stored)
        sources = {name: config.where(name) for name in stored if config and name not in given}
        settings = {**stored, **given}
        named = frozenset(settings)
        for name in TABLES:
            if all(isinstance(x.get(name), dict) for x in (stored, given)):
                settings[name] = merged_table(given[name], stored[name])
        if "wrappers" in given:
            settings["wrappers"] = merged_wrappers(given["wrappers"], stored.get("wrappers"))
        run = {}
        for name in RUN_KEYS:
            try:
                if name in settings:
                    run[name] = _run_value(name, settings.pop(name))
            except SettingsError as error:
                raise (
                    SettingsError(f"{sources[name]}: {error}") if name in sources else error
                ) from None
        if "agent" not in run or not (run.get("env") or run.get("data")):
            raise SettingsError(
                "Name an agent and an env, as in: tfagents-lite train dqn CartPole-v1"
            )
        if is_table(run.get("data")):
            run = _TABLE_DEFAULTS | run
        elif "data" in given:  # The file's columns were those of its own data.
            run = {k: v for k, v in run.items() if k not in COLUMN_KEYS or k in given}
        if config is not None:
            settings = upgrade.file_settings(config.version, run["agent"], settings, resuming) | {
                name: settings[name] for name in given if name in settings
            }
        # Presets are tuned for learning from the env.
        use_preset = use_preset and not recorded and not run.get("data")
        preset = presets.lookup(run["agent"], run["env"]) if use_preset else None
        if preset is not None:
            run, settings = preset.run | run, preset.with_overrides(settings)
        if run.get("env") and str(settings.get("cost_limit")).lower() not in ("none", "null"):
            run.setdefault("eval_episodes", 100)  # The best policy is chosen close to the limit.
        plan = cls(
            **run, settings=settings, preset=preset is not None, given=named, sources=sources
        )
        if preset is not None:
            plan.stretch(preset.settings.keys() - named, preset.steps)
        if "steps" in stored and "steps" in given and not resuming:
            with contextlib.suppress(SettingsError):  # The argument has replaced a bad value.
                plan.stretch(sources, _run_value("steps", stored["steps"]))
        if "imitate" in sources and "data" in given:
            plan.imitate &= plan.data is not None
        plan.require_consistent()
        return plan

    def stretch(self, names: Iterable[str], old_steps: int) -> None:
        """Make those of these settings that are schedules for `old_steps` last for `steps`."""
        chosen = {name: self.settings[name] for name in names if name in self.settings}
        for name, schedule in stretched(chosen, old_steps, self.steps).items():
            self.unstretched[name], self.settings[name] = self.settings[name], schedule

    def require_consistent(self) -> None:
        if self.imitate and self.data is None:
            raise SettingsError("imitate needs the demonstrations. Name them with --data.")
        require_columns(self.data, self.columns)
        if self.env and is_table(self.data):
            raise SettingsError(f"A policy for a table's rows cannot play an env: drop {self.env}.")
        if self.hold_out and self.data is None:
            raise SettingsError("hold_out needs episodes to hold out. Name them with --data.")
        if self.hold_out_by and not self.hold_out:
            raise SettingsError("hold_out_by would have no effect without a --hold-out above 0.")
        if self.hold_out_by == "time" and self.columns and not self.time:
            raise SettingsError("hold_out_by=time needs the table's times. Name them with --time.")
        usual = Plan(self.agent)
        idle = [name for name in _NEED_ENV if getattr(self, name) != getattr(usual, name)]
        if idle and not self.env:
            raise SettingsError(f"{', '.join(idle)} would have no effect without an env. Name one.")

    @property
    def columns(self) -> dict[str, Any]:
        """How to read its table."""
        return {name: value for name in COLUMN_KEYS if (value := getattr(self, name))}

    @property
    def subject(self) -> str:
        """The env, or else the data."""
        return self.env or Path(self.data or "").stem

    @property
    def deterministic(self) -> bool | None:
        """As `evaluate` takes it."""
        return False if self.sample else None

    def trusted_env(self) -> str:
        """The env's name, unless it came from a file and would import code."""
        if "env" in self.sources and imports_code(self.env):
            raise SettingsError(
                f"{self.sources['env']}: a stored file never imports code, so name the env "
                f"{self.env} on the command line."
            )
        return self.env

    def located(self, error: SettingsError) -> SettingsError:
        """`error`, with the file and line of each setting that it complains of."""
        lines = [
            f"{self.sources[name]}: {problem}" if name in self.sources else problem
            for name, problem in error.problems.items()
        ]
        return SettingsError("\n".join(reversed(lines))) if lines else error

    def write(self, path: Path, versions: Mapping[str, str]) -> None:
        run = {name: getattr(self, name) for name in RUN_KEYS if name not in COLUMN_KEYS}
        run = {name: value for name, value in run.items() if value not in (None, "")}
        settings = {name: "none" if x is None else x for name, x in storable(self.settings).items()}
        head = tomli_w.dumps({"format_version": self.format_version, **run})
        # Each on one line, since a wide table has more columns than a file may have lines.
        head += "".join(f"{name} = {toml_text(x)}\n" for name, x in self.columns.items())
        rest = tomli_w.dumps({"settings": to_toml_values(settings), "versions": dict(versions)})
        try:
            content = f"{head}\n{rest}".encode()
        except UnicodeEncodeError as error:
            raise SettingsError(f"{path} cannot record text that is not UTF-8: {error}.") from None
        with atomic_write(path) as file:
            file.write(content)


_NOT_RUN_KEYS = ("settings", "format_version", "preset", "given", "sources", "unstretched")
RUN_KEYS = [field.name for field in dataclasses.fields(Plan) if field.name not in _NOT_RUN_KEYS]


def stretched(settings: Mapping[str, Any], old_steps: int, new_steps: int) -> dict[str, str]:
    """The schedules that ended with a run of `old_steps`, laid out for a longer one.

    A learning rate that would reach 0 within the added steps is stretched too.
    """
    longer = {}
    for name, value in settings.items():
        if not (isinstance(value, str) and (match := _SCHEDULE.fullmatch(value))):
            continue
        try:
            end, steps = parse_number(match[2]), parse_whole(match[3])
        except ValueError:
            continue  # The setting's own check says what is wrong.
        stops_learning = name.endswith("learning_rate") and end == 0
        if old_steps <= steps < new_steps and (steps == old_steps or stops_learning):
            longer[name] = f"{match[1]}, {new_steps})"
    return longer


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as a file may hold them."""
    kept = {name: without_secrets(value, name) for name, value in settings.items()}
    if kept.get("wrappers") is SECRET:
        kept["wrappers"] = list(map(without_secrets, checked_wrappers(settings["wrappers"])))
    return kept


def showable(name: str, value: Any, env: str) -> Any:
    """A setting of a run on `env`, as it may be printed or logged."""
    from tfagents_lite.envs.maker import canonical_id

    env_id = None
    with contextlib.suppress(Error):
        env_id = None if imports_code(env) else canonical_id(env)
    return redacted(name, value, env_id)


def _wrappers(given: Any) -> list[dict[str, Any]]:
    return [from_toml_values(dict(wrapper)) for wrapper in checked_wrappers(given)]


def _wrapper_flag(wrapper: Mapping[str, Any]) -> str:
    arguments = toml_text({key: value for key, value in wrapper.items() if key != "wrapper"})
    return f"--wrapper={wrapper['wrapper']}" + (f"({arguments[1:-1]})" if len(wrapper) > 1 else "")


def _secret_parts(table: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are secrets, or stand in for one, with the dicts that lead to them."""
    parts = {}
    for key, value in table.items():
        if value is SECRET or without_secrets(value, key) is SECRET:
            parts[key] = value
        elif isinstance(value, dict) and (inner := _secret_parts(value)):
            parts[key] = inner
    return parts


def unrecorded_flags(settings: Mapping[str, Any], shown: bool) -> list[str]:
    """The flags for what a settings file cannot hold: secrets, and the user's own wrappers.

    With `shown` they are for printing, and have `<secret>` and `<text>` in place of values.
    """
    flags = []
    for name in (name for name in TABLES if isinstance(settings.get(name), dict)):
        for key, value in _secret_parts(settings[name]).items():
            text = toml_text(without_secrets(value, key) if shown else value)
            flags.append(f"--set={name}.{key}={text}")
    wrappers = _wrappers(settings.get("wrappers"))
    if any(":" in x["wrapper"] or _secret_parts(x) for x in wrappers):
        flags += map(_wrapper_flag, redacted("wrappers", wrappers, None) if shown else wrappers)
    return flags


def _filled(given: Any, recorded: Any) -> Any:
    if isinstance(given, dict) and isinstance(recorded, dict):
        return {key: _filled(x, recorded.get(key, x)) for key, x in given.items()}
    return recorded if isinstance(given, Unsaved) else given


def merged_table(given: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """`recorded`, updated with `given`. Only an inner dict with a secret is merged."""
    replaced = {key: without_secrets(x, key) for key, x in recorded.items() if key in given}
    return {**recorded, **fill_in(replaced, given)}


def merged_wrappers(given: Any, recorded: Any) -> Any:
    """The `given` wrappers, with the recorded value for each `<text>` of a printed command."""
    wrappers = _wrappers(given)
    if wrappers == checked_wrappers(given):
        return given
    for index, old in enumerate(checked_wrappers(recorded)[: len(wrappers)]):
        if old["wrapper"] == wrappers[index]["wrapper"]:
            wrappers[index] = _filled(wrappers[index], old)
    return wrappers


def require_secrets(settings: Mapping[str, Any]) -> None:
    """Ask by name for the secrets that a settings file leaves out."""
    tables = {name: settings[name] for name in TABLES if isinstance(settings.get(name), dict)}
    wrappers = _wrappers(settings.get("wrappers"))
    missing = [".".join(map(str, path)) for path in gaps(tables)]
    missing += [f"{x['wrapper']}'s {'.'.join(path)}" for x in wrappers for path in gaps(x)]
    if missing:
        raise SettingsError(
            f"No file holds a secret, so give {', '.join(missing)} again, by filling in: "
            + shlex.join(unrecorded_flags(settings, shown=True))
        )


def _secrets(value: Any, name: str = "", inside: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets(item, key, inside or is_secret(name, value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, name, inside)
    elif inside or is_secret(name, value):
        yield str(value)


def scrubbed(text: str, settings: Mapping[str, Any]) -> str:
    """`text`, such as an env's error, without the secrets among these settings."""
    for secret in sorted(_secrets(dict(settings)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, repr(SECRET))
    return text
