"""Every error that the package raises on purpose."""

import importlib
from collections.abc import Mapping
from types import MappingProxyType, ModuleType

__all__ = [
    "CapacityError",
    "DataError",
    "DependencyError",
    "DivergedError",
    "EnvError",
    "Error",
    "ExportError",
    "FormatError",
    "NotFoundError",
    "ServerError",
    "SettingsError",
    "SpaceError",
    "StorageError",
    "UsageError",
    "WorkerError",
]


class Error(Exception):
    """The base of every deliberate error. Each also derives from the fitting built-in."""


class SettingsError(Error, ValueError):
    """A setting or an argument has a wrong name or value."""

    # What is wrong with each named setting, for callers that know where it was written.
    problems: Mapping[str, str] = MappingProxyType({})


class SpaceError(Error, ValueError):
    """A space is not supported, or a value does not belong to its space."""


class DataError(SpaceError):
    """A dataset has a bad row, or does not fit the agent."""


class EnvError(Error, ValueError):
    """An environment cannot be made, or broke the Gymnasium contract."""


class WorkerError(Error, RuntimeError):
    """A process that steps environments died or kept failing."""


class UsageError(Error, RuntimeError):
    """A call makes no sense in the agent's present state."""


class DivergedError(Error, FloatingPointError):
    """A loss or a gradient stopped being finite."""


class CapacityError(Error, MemoryError):
    """The replay would not fit in memory."""


class FormatError(Error, ValueError):
    """A stored file is damaged, too new, or made for something else."""


class NotFoundError(Error, FileNotFoundError):
    """A path does not hold what was asked for."""


class StorageError(Error, OSError):
    """A file or folder cannot be written."""


class ExportError(Error, RuntimeError):
    """A policy cannot be exported in a form that a server would run correctly."""


class ServerError(Error, ConnectionError):
    """A model server cannot be reached, or refused a request."""


class DependencyError(Error, ImportError):
    """A package is missing or set up in a way that cannot work."""


def missing_extra(need: str, extra: str) -> DependencyError:
    return DependencyError(
        f"{need} needs the '{extra}' extra. "
        f'In a checkout of tfagents_lite, run: pip install ".[{extra}]"'
    )


def import_extra(module: str, need: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(need, extra) from error
