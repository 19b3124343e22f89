"""Write the table of docs/gpu.md from benchmarks/results/gpu_loops.jsonl."""

import json
from pathlib import Path

from gpu_loops import CASES
from pages import fill, table

LINES = (Path(__file__).parent / "results" / "gpu_loops.jsonl").read_text().splitlines()
DONE = {(result["row"], result["platform"]): result for result in map(json.loads, LINES)}


def line(name: str) -> list[str]:
    agent, _, settings = CASES[name]
    gpu = DONE[name, "gpu"]
    speeds = (DONE[name, platform]["steps_per_second"] for platform in ("gpu", "cpu"))
    return [
        agent,
        ", ".join(f"`{key}={value!r}`" for key, value in settings.items()).replace("'", '"'),
        *(f"{float(f'{speed:.2g}'):,.0f}" for speed in speeds),
        f"{gpu['replay_mb']:.0f}" if gpu["replay_mb"] else "",
        f"{gpu['scratch_mb']:.1f}",
    ]


def errors() -> str:
    rounded, exact = (max(x[key] for x in DONE.values()) for key in ("error", "error_without_tf32"))
    return (
        "A rollout's change of the weights differs from TensorFlow's on a CPU by up to "
        f"{rounded:.1%} of its norm, or {exact:.3%} without TF32."
    )


if __name__ == "__main__":
    header = ["Agent", "Settings", "GPU, steps/s", "CPU, steps/s", "Replay, MB", "Scratch, MB"]
    fill("gpu.md", loops=f"{table(header, map(line, CASES))}\n\n{errors()}")
