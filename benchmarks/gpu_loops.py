"""Run the twins' training loops on a machine that has a GPU and JAX, but no TensorFlow.

    python benchmarks/gpu_loops.py write FOLDER    # with TensorFlow: each loop, as StableHLO
    python benchmarks/gpu_loops.py run FOLDER      # with JAX: prints results/gpu_loops.jsonl

It shows what XLA makes of a loop on a GPU. It runs none of TensorFlow's own code there.
"""

import argparse
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

_CARTPOLE, _PENDULUM = "tf/CartPole-v1", "tf/Pendulum-v1"
_LARGE_REPLAY = {"replay_capacity": 10_000_000}
# The agent, its env, and what differs from the defaults.
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "dqn": ("DQN", _CARTPOLE, {}),
    "dqn-large-replay": ("DQN", _CARTPOLE, _LARGE_REPLAY),
    "dqn-prioritized": ("DQN", _CARTPOLE, {"prioritized": True}),
    "dqn-prioritized-large-replay": ("DQN", _CARTPOLE, {"prioritized": True, **_LARGE_REPLAY}),
    "dqn-memory-large-replay": ("DQN", _CARTPOLE, {"memory": "gru", "replay_capacity": 1_000_000}),
    "ddpg": ("DDPG", _PENDULUM, _LARGE_REPLAY),
    "td3": ("TD3", _PENDULUM, _LARGE_REPLAY),
    "sac": ("SAC", _PENDULUM, _LARGE_REPLAY),
    "sac-wide": ("SAC", _PENDULUM, {"hidden_units": (512, 512), "batch_size": 1024}),
    "xqc": ("XQC", _PENDULUM, _LARGE_REPLAY),
    "a2c": ("A2C", _CARTPOLE, {}),
    "ppo": ("PPO", _CARTPOLE, {}),
    "ppo-many-envs": (
        "PPO",
        _CARTPOLE,
        {"num_envs": 4096, "rollout_length": 16, "batch_size": 16384, "passes": 4},
    ),
}
SECONDS, ROUNDS = 1.0, 3


def write(name: str, folder: Path) -> None:
    """Save the loop, its variables once updates have begun, and those after one more rollout."""
    import tensorflow as tf

    import tfagents_lite as tfl

    kind, env, settings = CASES[name]
    agent = getattr(tfl, kind)(env, seed=0, **settings)
    agent.fit(getattr(agent.settings, "warmup_steps", 0) + 10, verbose=0)
    programs = agent._learner.programs
    loop, one = programs.traced["loop"], tf.constant(1)
    known = {id(x.handle): (key, x) for key, x in programs._variables.items()}
    function = tf.function(lambda rollouts: loop(rollouts), jit_compile=True, autograph=False)
    variables = dict(known[id(x)] for x in function.get_concrete_function(one).captured_inputs)
    module = function.experimental_get_compiler_ir(one)(stage="stablehlo")
    before = {key: x.numpy().copy() for key, x in variables.items()}
    loop(one)
    after = {f"after/{key}": x.numpy() for key, x in variables.items() if "/weights/" in key}
    steps = agent.settings.num_envs * agent.settings.rollout_length
    about = {"module": module, "order": list(before), "steps": steps}
    np.savez_compressed(folder / name, about=json.dumps(about).encode(), **before, **after)


class Loop:
    """A saved loop, compiled for one of JAX's platforms."""

    def __init__(self, path: Path, platform: str, tf32: bool = True) -> None:
        import jax
        from jax.extend import backend

        jax.config.update("jax_enable_x64", True)
        self.saved = dict(np.load(path))
        about = json.loads(self.saved["about"].item())
        self.steps, module = about["steps"], about["module"]
        # TensorFlow leaves two ops that StableHLO lacks. Converting to the same type is a copy.
        module = module.replace("= mhlo.copy ", "= stablehlo.convert ")
        module = re.sub(r"= mhlo\.erf (\S+) : (\S+)", r"= chlo.erf \1 : \2 -> \2", module)
        if not tf32:
            module = module.replace("[DEFAULT, DEFAULT]", "[HIGHEST, HIGHEST]")
        device, began = jax.devices(platform)[0], time.perf_counter()
        options = backend.get_compile_options(1, 1)
        self.program = device.client.compile_and_load(module, [device], options)
        self.compile_seconds = time.perf_counter() - began
        self._put = lambda x: jax.device_put(x, device, may_alias=False)
        self.variables = {key: self._put(self.saved[key]) for key in about["order"]}
        # The first argument is the count. Each result but the first takes a variable's place.
        pairs = re.findall(r"number = (\d+) : i64}, output_index = array<i64: (\d+)", module)
        self._results = {about["order"][int(given) - 1]: int(result) for given, result in pairs}

    def run(self, rollouts: int) -> float:
        """Returns the seconds that they took."""
        began = time.perf_counter()
        results = self.program.execute([self._put(np.int32(rollouts)), *self.variables.values()])
        if not results[0]:
            raise RuntimeError("The loop stopped at a value that is not finite.")
        self.variables |= {key: results[index] for key, index in self._results.items()}
        return time.perf_counter() - began

    def error(self) -> float:
        """How far the first rollout's change of the weights is from TensorFlow's, as its share."""
        self.run(1)
        keys = [key for key in self.variables if f"after/{key}" in self.saved]
        keys = [key for key in keys if "preprocessor" not in key]
        expected, ours, start = (
            np.concatenate([np.ravel(source[prefix + key]) for key in keys])
            for source, prefix in ((self.saved, "after/"), (self.variables, ""), (self.saved, ""))
        )
        return float(np.linalg.norm(ours - expected) / np.linalg.norm(expected - start))

    def speed(self) -> float:
        rollouts = 1
        while (seconds := self.run(rollouts)) < SECONDS / 4:
            rollouts *= 4
        rollouts = max(1, round(rollouts * SECONDS / seconds))
        return rollouts * self.steps / statistics.median(self.run(rollouts) for _ in range(ROUNDS))


def run(name: str, folder: Path, platform: str) -> dict[str, Any]:
    loop = Loop(path := folder / f"{name}.npz", platform)
    replay = sum(x.nbytes for key, x in loop.variables.items() if key.startswith("replay/"))
    figures = {
        "compile_seconds": loop.compile_seconds,
        "error": loop.error(),
        "error_without_tf32": Loop(path, platform, tf32=False).error(),
        "steps_per_second": loop.speed(),
        "replay_mb": replay / 1e6,
        # A copy of the replay would need room here.
        "scratch_mb": loop.program.get_compiled_memory_stats().temp_size_in_bytes / 1e6,
    }
    return {"row": name, "platform": platform} | {k: float(f"{x:.4g}") for k, x in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["write", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--platforms", nargs="+", default=["gpu", "cpu"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name in arguments.names or CASES:
        if arguments.command == "write":
            write(name, arguments.folder)
        else:
            for platform in arguments.platforms:
                print(json.dumps(run(name, arguments.folder, platform)), flush=True)
