"""Calling Python from inside an XLA program, through XLA's foreign function interface.

The structs are those of `xla/ffi/api/c_api.h`, as far as they are read. They change between
versions, so the bridge is used only on versions listed here, and after a self-test.
"""

import concurrent.futures
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

_KNOWN_VERSIONS = {(0, 4)}
_NAME = b"tfagents_lite_host_call"
NODE_NAME = "host_call"
# Wheels without CUDA lack the first, and export the C++ function behind it. Windows has neither.
_GET_API = (
    ("libtensorflow_framework", "XLA_FFI_GetApi"),
    ("libtensorflow_cc", "_ZN3xla3ffi12GetXlaFfiApiEv"),
)
_METADATA_EXTENSION = 1
_TYPES = {"float32": "f32", "float64": "f64", "int64": "i64"}
_pointer, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEAD: dict[str, Any] = {"struct_size": _size, "extension": _pointer}
_Version = _struct(**_HEAD, major=_int, minor=_int)
_Api = _struct(**_HEAD, version=_Version, skipped=_pointer * 4, register=_pointer)
_Buffer = _struct(**_HEAD, dtype=_int, data=_pointer)
_Buffers = _struct(
    **_HEAD, count=ctypes.c_int64, types=_pointer, items=ctypes.POINTER(ctypes.POINTER(_Buffer))
)
_Frame = _struct(**_HEAD, api=_pointer, context=_pointer, stage=_int, args=_Buffers, rets=_Buffers)
_Metadata = _struct(
    struct_size=_size, version=_Version, traits=ctypes.c_uint32, state_type=ctypes.c_int64
)
_Extension = _struct(
    struct_size=_size, type=_int, next=_pointer, metadata=ctypes.POINTER(_Metadata)
)
_Handler = ctypes.CFUNCTYPE(_pointer, _pointer)
_Text = _struct(start=ctypes.c_char_p, length=_size)
_Registration = _struct(
    **_HEAD,
    name=_Text,
    platform=_Text,
    earlier_stages=_pointer * 3,
    execute=_Handler,
    later_stage=_pointer,
    traits=ctypes.c_uint32,
)


class Callee(Protocol):
    def __call__(self, given: bytes) -> bytes:
        """The bytes of the result, from those of the argument. It must not raise."""


class Target:
    """A callee that takes `size` bytes. Programs name it by `number`, for as long as it lives."""

    def __init__(self, callee: Callee, size: int) -> None:
        self.callee, self.size, self.number = callee, size, next(_numbers)
        _targets[self.number] = weakref.ref(self)
        weakref.finalize(self, _targets.pop, self.number)


# A handler cannot be unregistered, so there is one, and each call names its target by number.
_targets: dict[int, Callable[[], Any]] = {}
_numbers = itertools.count()
_thread = threading.local()
_version: Any = None
_lock = threading.Lock()


# The process's memory from address 8 on, as bytes and as words. A step reads a dozen fields, and
# indexing these costs a tenth of what the structs' attributes do.
_bytes = memoryview((ctypes.c_char * 2**60).from_address(8)).cast("B")
_words = _bytes.cast("Q")


def _word(*fields: Any) -> int:
    """What to add to a struct's address over 8, for a nested field's index in `_words`."""
    return int(sum(field.offset for field in fields)) // 8 - 1


_EXTENSION, _DATA = _word(_Frame.extension), _word(_Buffer.data)
_ARGUMENTS, _RESULTS = _word(_Frame.args, _Buffers.items), _word(_Frame.rets, _Buffers.items)


def _tells_version(address: int) -> bool:
    """XLA asks for the handler's version once, through an extension of the frame."""
    extension = _Extension.from_address(address)
    if extension.type == _METADATA_EXTENSION:
        metadata = extension.metadata[0]
        metadata.version, metadata.traits, metadata.state_type = _version, 0, 0
    return bool(extension.type == _METADATA_EXTENSION)


@_Handler
def _handle(frame: int) -> None:
    words, frame = _words, frame >> 3
    if words[frame + _EXTENSION] and _tells_version(words[frame + _EXTENSION]):
        return
    if not _thread.__dict__:
        # Otherwise Python builds and frees its state for this thread at every call.
        _thread.state = ctypes.pythonapi.PyGILState_Ensure()
    arguments = words[frame + _ARGUMENTS] >> 3
    target = _targets[words[(words[(words[arguments - 1] >> 3) + _DATA] >> 3) - 1]]()
    given = words[(words[arguments] >> 3) + _DATA] - 8
    result = target.callee(_bytes[given : given + target.size].tobytes())
    start = words[(words[(words[frame + _RESULTS] >> 3) - 1] >> 3) + _DATA] - 8
    _bytes[start : start + len(result)] = result


def _mlir_type(spec: Any) -> str:
    return f"tensor<{''.join(f'{n}x' for n in spec.shape)}{_TYPES[spec.dtype.name]}>"


def call_in_xla(number: tf.Tensor, given: tf.Tensor, after: tf.Tensor, size: int) -> tf.Tensor:
    """An XLA op that gives a target one tensor, and gets `size` float32s from it.

    `after` is a float32 that is not read. It makes this call wait for an earlier one.
    """
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops  # noqa: TID251

    arguments, spec = [number, given, after], tf.TensorSpec([size])
    types, result = list(map(_mlir_type, arguments)), _mlir_type(spec)
    module = f"""module {{
      func.func public @main(%a: {types[0]}, %b: {types[1]}, %c: {types[2]}) -> {result} {{
        %result = stablehlo.custom_call @{_NAME.decode()}(%a, %b, %c)
          {{api_version = 4 : i32, backend_config = {{}}, has_side_effect = true}}
          : ({", ".join(types)}) -> {result}
        return %result : {result}
      }}
    }}"""
    return gen_xla_ops.xla_call_module(
        arguments, version=9, module=module, Sout=[spec.shape], Tout=[spec.dtype], platforms=["CPU"]
    )[0]


def _answer_array(number: np.ndarray, given: np.ndarray) -> np.ndarray:
    return np.frombuffer(_targets[int(number)]().callee(given.tobytes()), np.float32).copy()


def call_in_graph(number: tf.Tensor, given: tf.Tensor, after: tf.Tensor, size: int) -> tf.Tensor:
    """The same call outside XLA, which works with any TensorFlow."""
    if tf.executing_eagerly():
        return tf.constant(_answer_array(number.numpy(), given.numpy()))
    with tf.control_dependencies([after]):
        result = tf.numpy_function(_answer_array, [number, given], tf.float32, name=NODE_NAME)
    result.set_shape([size])
    return result


def _find_get_api() -> Any:
    for library, symbol in _GET_API:
        for path in Path(tf.sysconfig.get_lib()).glob(f"{library}.*"):
            if (function := getattr(ctypes.CDLL(str(path)), symbol, None)) is not None:
                return function
    return None


def _register() -> bool:
    global _version
    if (get_api := _find_get_api()) is None:
        return False
    get_api.restype = ctypes.POINTER(_Api)
    api = get_api().contents
    _version = api.version
    if (_version.major, _version.minor) not in _KNOWN_VERSIONS:
        return False
    names = _Text(_NAME, len(_NAME)), _Text(b"Host", 4)
    request = _Registration(ctypes.sizeof(_Registration), None, *names, execute=_handle)
    return not ctypes.CFUNCTYPE(_pointer, ctypes.POINTER(_Registration))(api.register)(request)


@functools.cache
def _works() -> bool:
    if not _register():
        return False
    target = Target(lambda given: given[4:] + given[:4], 8)
    test = tf.function(lambda n, x: call_in_xla(n, x, x[0], 2), jit_compile=True, autograph=False)
    try:
        with tf.device("/device:CPU:0"):
            return np.array_equal(test(np.int64(target.number), np.array([1, 2], "f")), [2, 1])
    except (tf.errors.OpError, ImportError):
        return False


def _works_under_lock() -> bool:
    with _lock:
        return _works()


@functools.cache
def available() -> bool:
    """Whether `call_in_xla` works with this TensorFlow."""
    # Ctrl-C is raised on the main thread. Inside the handler, ctypes would swallow it and hand
    # XLA a wild pointer, so the handler must never run there.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(_works_under_lock).result()
