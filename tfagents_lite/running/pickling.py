"""Sending work to another process, with any classes and functions from a script or a notebook."""

import io
import linecache
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from tfagents_lite.errors import UsageError


def _with_source(
    build: Callable[..., CodeType], arguments: tuple[Any, ...], file: str, lines: list[str]
) -> CodeType:
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return build(*arguments).replace(co_filename=file)


class _Pickler(cloudpickle.Pickler):
    """Keeps the code's source, without which AutoGraph cannot convert an `if` on a tensor."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType) and (lines := linecache.getlines(value.co_filename)):
            return _with_source, (*self.dispatch_table[CodeType](value), value.co_filename, lines)
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise UsageError(
            f"The work cannot be sent to another process: {error}. Give envs and models as "
            "functions, and open files and connections inside them."
        ) from error
    return file.getvalue()
