"""What the runners of ONNX and LiteRT models share."""

from pathlib import Path

import numpy as np

from tfagents_lite.errors import FormatError, SpaceError
from tfagents_lite.serving.wire import Specs, Wire
from tfagents_lite.spaces.task import Arrays


class Converted:
    """A model in one file, which cannot sample and has no checks of its own."""

    signatures = ("serving_default", "details")
    stored_signatures: tuple[str, ...]
    """Those that the file itself has."""
    inputs: Specs
    outputs: Specs

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self._open(file.read_bytes())
        except (FormatError, ImportError, OSError):
            raise
        except Exception as error:  # The runtimes' errors have no other base in common.
            raise FormatError(f"{file} is corrupt: {str(error).strip()[-300:]}") from error

    def _open(self, content: bytes) -> None:
        raise NotImplementedError

    def _invoke(self, signature: str, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def close(self) -> None:
        """The model holds only memory, which goes when it does."""

    def _refusal(self, cause: str) -> FormatError:
        return FormatError(f"{self.file} is not just a policy: it {cause}.")

    def input_names(self, names: list[str]) -> dict[str, str]:
        """What the model calls each of a task's inputs."""
        return {name: name for name in names}

    def fits(self, wire: Wire) -> bool:
        """Whether the model takes and gives what `wire` says."""
        names = self.input_names(list(wire.inputs))
        inputs = {names[name]: spec for name, spec in wire.inputs.items()}
        return self.inputs == inputs and wire.outputs.items() <= self.outputs.items()

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        """What the model itself gives, unchecked."""
        names = self.input_names(list(inputs))
        try:
            return self._invoke(signature, {names[name]: x for name, x in inputs.items()})
        except Exception as error:
            cause = str(error).strip()[-300:]
            raise SpaceError(f"The export refused this input: {cause}") from None

    def __call__(self, signature: str, inputs: Arrays) -> Arrays:
        if len(next(iter(inputs.values()))):
            outputs = self.run("details", inputs)  # An action alone would hide an overflow.
        else:  # Some kernels fail on an empty batch.
            outputs = {k: np.zeros((0, *shape), kind) for k, (kind, shape) in self.outputs.items()}
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise SpaceError("The export refused this input: the policy overflowed on it.")
        return outputs
