"""Write the measured tables and the chart of the docs, from the files in benchmarks/results."""

import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from pages import DOCS, fill, table

from tfagents_lite.running.reports import save_figure

RESULTS = Path(__file__).parent / "results"
SPEED, COSTS, TABLES, STARTUP = (
    json.loads((RESULTS / f"{x}.json").read_text()) for x in ("speed", "costs", "tables", "startup")
)
RACE = SPEED.pop("race")
NAMES = {
    "tfl": "tfagents_lite",
    "tfl-own": "tfagents_lite, on the caller's thread",
    "tfl-tf": "tfagents_lite, TensorFlow env",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rejax": "rejax, JAX env",
    "tfl-gymnax": "tfagents_lite, JAX env",
}
SHORT = {"sb3": "SB3", "sbx": "SBX", "rejax": "rejax"}
# For each workload: the peers of which the faster counts on a Gymnasium env, and the twin's peer.
AGAINST = {
    "dqn-small": (("sb3", "sbx"), "rejax"),
    "a2c": (("sb3",), "rejax"),
    "ppo": (("sbx",), "rejax"),
    "ppo-lstm": (("sb3",), None),
    "ddpg-small": (("sbx",), "sbx"),
    "ddpg-cheetah": (("sbx",), None),
    "sac-cheetah": (("sbx",), None),
    "dqn-pong": (("sb3", "sbx"), None),
}
SLOW_ENV = "ddpg-slow-env"
STARTING = {"tfl": "tfagents_lite", "tfl-tf": "With the twin", **SHORT}
CHEETAH_GFLOP_PER_UPDATE = 0.66


def middle(runs: list[dict], key: str = "steps_per_second") -> float:
    return median(run[key] for run in runs)


def spread(runs: list[dict], key: str = "steps_per_second") -> str:
    values = [run[key] for run in runs]
    return f"{min(values):,.0f} to {max(values):,.0f}"


def ratios(name: str, library: str, peers: tuple[str, ...]) -> list[float]:
    """Each round's speed over the faster peer's. The machine drifts less within a round."""
    rounds = zip(*(SPEED[name][each] for each in (library, *peers)), strict=True)
    speeds = ([run["steps_per_second"] for run in runs] for runs in rounds)
    return [own / max(others) for own, *others in speeds]


def multiple(name: str, library: str, peers: tuple[str, ...]) -> str:
    each = ratios(name, library, peers)
    return f"**{median(each):.2f}\N{MULTIPLICATION SIGN}** ({min(each):.2f} to {max(each):.2f})"


def ratio_lines() -> list[list[str]]:
    return [
        [
            f"`{name}`",
            "the faster of " * (len(peers) > 1) + " and ".join(SHORT[peer] for peer in peers),
            multiple(name, "tfl", peers),
            multiple(name, "tfl-own", peers),
            f"{multiple(name, 'tfl-tf', (rival,))} of {SHORT[rival]}" if rival else "",
        ]
        for name, (peers, rival) in AGAINST.items()
    ]


def gymnax_lines() -> list[list[str]]:
    names = (name for name, libraries in SPEED.items() if "tfl-gymnax" in libraries)
    return [[f"`{name}`", multiple(name, "tfl-gymnax", ("rejax",))] for name in names]


def share(name: str, library: str) -> str:
    """Of the speed that the env and the learner would have in turn, with nothing between them."""
    parts = (ratios(name, library, (part,)) for part in ("env", "tfl-learner"))
    return f"{median(map(sum, zip(*parts, strict=True))):.0%}"


def limit_lines() -> list[list[str]]:
    return [
        [
            f"`{name}`",
            *(f"{1e6 / middle(SPEED[name][part]):,.0f}" for part in ("env", "tfl-learner")),
            share(name, "tfl") if "tfl" in SPEED[name] else "",
            share(name, "tfl-own"),
            f"{median(ratios(name, 'tfl-unset', ('tfl',))):.0%}"
            if "tfl-unset" in SPEED[name]
            else "",
        ]
        for name in [*AGAINST, SLOW_ENV]
    ]


def first_update_lines() -> list[list[str]]:
    def seconds(runs: list[dict] | None) -> str:
        return f"{runs[0]['startup_seconds']:.1f}" if runs else ""

    return [[f"`{name}`", *(seconds(SPEED[name].get(x)) for x in STARTING)] for name in AGAINST]


def again_lines() -> list[list[str]]:
    ten, tune, first, growth = (STARTUP[x] for x in ("ten_seeds", "tune", "first_update", "growth"))

    def times(figures: dict[str, float], name: str) -> str:
        return f"{figures[f'{name} seconds']:.0f} s; {figures[f'{name} cpu']:.0f} of CPU time"

    return [
        ["Ten seeds each of A2C and PPO, 16,000 steps: with `restart`", times(ten, "restart")],
        ["The same with a new agent for each", times(ten, "new agents")],
        ["The same with `compare`, which also scores them", times(ten, "compare")],
        ["`tune ppo`, 20 trials of 8,000 steps", times(tune, "usual")],
        ["The same over continuous settings alone", times(tune, "continuous")],
        *(
            [
                f"`train {agent}`, from TensorFlow's import to the first updates, twice",
                f"{first[f'{agent} first']:.1f} s, then {first[f'{agent} later']:.1f} s",
            ]
            for agent in ("dqn", "ppo")
        ),
        [
            "Memory gained per `configure`, `restart`, new agent, and `fit_offline` between fits",
            ", ".join(f"{megabytes:.1f}" for megabytes in growth.values()) + " MB",
        ],
    ]


def speed_lines() -> list[list[str]]:
    return [
        [
            f"`{name}`",
            NAMES[library],
            f"{middle(runs):,.0f}",
            spread(runs),
            f"{middle(runs, 'peak_megabytes'):,.0f}",
        ]
        for name, libraries in SPEED.items()
        for library, runs in libraries.items()
        if library in NAMES
    ]


def cost_lines() -> list[list[str]]:
    ours, theirs = (middle(RACE[library], "seconds") for library in ("tfl", "sb3"))
    gflops, replay, pgpe = COSTS["matmul"]["gflops"], COSTS["replay"], COSTS["pgpe"]
    of_limit = middle(SPEED["ddpg-cheetah"]["tfl"]) * CHEETAH_GFLOP_PER_UPDATE / gflops
    act, watching = COSTS["act"]["microseconds"], COSTS["watching"]["percent"]
    slowest = max(pgpe[f"seconds {seed}"] for seed in range(3))
    worst = min(pgpe[f"score {seed}"] for seed in range(3))
    lines = [
        [
            "From the shell prompt to 475 on CartPole-v1, median of five seeds",
            f"{ours:.1f} s ({spread(RACE['tfl'], 'seconds')}); "
            f"SB3 {theirs:.1f} s ({spread(RACE['sb3'], 'seconds')})",
        ],
        [
            f"`ddpg-cheetah` against the matrix-multiply limit, {gflops:.0f} GFLOP/s",
            f"{of_limit:.0%}",
        ],
        [f"`{SLOW_ENV}` against its limit, with `overlap=False`", share(SLOW_ENV, "tfl-serial")],
    ]
    for size in ("small", "cheetah"):
        plain, normed = (COSTS[f"batch_norm_{size}"][kind] for kind in ("none", "batch"))
        measured = f"+{normed / plain - 1:.0%} ({plain:,.0f} to {normed:,.0f} µs)"
        what = f"Batch-norm in an update of `ddpg-{size}`"
        lines.append([what, measured])
    for kind in ("uniform", "prioritized"):
        measured = f"{replay[f'{kind} 10000']:.1f} and {replay[f'{kind} 1000000']:.1f} µs"
        lines.append([f"A step with a full {kind} replay of 10,000 and 1,000,000", measured])
    for kind, name in (("csv", "CSV"), ("parquet", "Parquet")):
        small, large = (TABLES[f"{kind} {rows}"] for rows in (10**6, 10**7))
        measured = (
            f"{small['seconds']:.1f} and {large['seconds']:.1f} s; {small['peak_megabytes']:,} and "
            f"{large['peak_megabytes']:,} MB, {large['megabytes_after_import']} of them imports"
        )
        lines.append([f"Reading 1 and 10 million rows of 8 columns from {name}", measured])
    memory, pong, usage = COSTS["memory"], COSTS["pong"], COSTS["command_help"]["seconds"]
    return [
        *lines,
        ["`act` with a 64-by-64 policy", f"{act:.0f} µs"],
        [
            "Memory at 50k and at 500k steps, with a full replay",
            f"{memory['50000']:,.0f} and {memory['500000']:,.0f} MB",
        ],
        [
            "A replay of 100,000 Pong transitions; the whole process after 20k steps",
            f"{pong['replay_megabytes']:,.0f} MB; {pong['process_megabytes']:,.0f} MB",
        ],
        ["Logs and checkpoints in DQN's CartPole run", f"{watching:.1f}%"],
        ["`tfagents-lite --help`", f"{usage:.2f} s"],
        [
            "Linear PGPE on `tf/CartPole-v1` after compiling, the worst of three seeds",
            f"{worst:.0f} in {slowest:.1f} s",
        ],
    ]


def worker_lines() -> list[list[str]]:
    workers, ceiling = COSTS["workers"], COSTS["ceiling"]
    return [
        [
            "Steps per second on an env that waits 20 ms a step: 1 worker, 8 workers",
            f"{workers['1']:.0f}, {workers['8']:.0f}: "
            f"{workers['8'] / workers['1']:.1f} times as many",
        ],
        ["The same with `subprocess=True` and 8 envs", f"{workers['subprocess']:.0f}"],
        [
            "A worker's resident memory",
            f"{workers['megabytes']:.0f} MB, {workers['own_megabytes']:.0f} of them its own",
        ],
        *(
            [
                f"The learner's ceiling: {name}, {pace}",
                f"{ceiling[name]:,.0f} a second, or {ceiling[name] * 0.02:.0f} workers at 20 ms",
            ]
            for name, pace in (("DQN", "an update per 4 steps"), ("DDPG", "an update per step"))
        ),
        [
            "DDPG with batch-norm and 4 workers, on Pendulum-v1 after 20k steps: seeds 0 to 2",
            " / ".join(f"{score:.0f}" for score in COSTS["ddpg_on_workers"].values()),
        ],
    ]


def draw_chart() -> None:
    figure = Figure(figsize=(8, 7.5), layout="constrained")
    axes, place, ticks = figure.subplots(), 0, []
    for name in AGAINST:
        libraries = [library for library in NAMES if library in SPEED[name]]
        ticks.append(place + (len(libraries) - 1) / 2)
        for library in libraries:
            color = ["#e8710a", "#a34d00", "#f6b26b", "#5f6368", "#4285f4", "#a8c7fa"][
                list(NAMES).index(library)
            ]
            ratio = median(ratios(name, library, ("sb3",)))
            bar = axes.barh(place, ratio, color=color, label=None if ticks[1:] else NAMES[library])
            axes.bar_label(bar, [f"{ratio:.1f}"], padding=3, fontsize="small")
            place += 1
        place += 1
    axes.set(xscale="log", xlabel="steps per second, as a multiple of Stable-Baselines3's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(ticks, list(AGAINST))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    save_figure(figure, DOCS / "images" / "speed.png")


def main() -> None:
    columns = ["Steps/s", "Range", "Peak MB"]
    ways = ["A registered env", "Your own env"]
    fill(
        "performance.md",
        ratios=table(["Workload", "Against", *ways, "The TensorFlow twin"], ratio_lines()),
        gymnax=table(["Workload", "Steps per second, over rejax's"], gymnax_lines()),
        limits=table(
            ["Workload", "Env, µs", "Learner, µs", *ways, "No threads set"], limit_lines()
        ),
        first=table(["Workload", *STARTING.values()], first_update_lines()),
        again=table(["What", "Measured"], again_lines()),
        speeds=table(["Workload", "Library", *columns], speed_lines()),
        costs=table(["What", "Measured"], cost_lines()),
    )
    fill("workers.md", workers=table(["What", "Measured"], worker_lines()))
    exports = COSTS["export"]
    lines = [
        [f"`{name}`", *(f"{exports[f'{name} {key}']:.0f}" for key in ("kilobytes", 1, 256))]
        for name in dict.fromkeys(key.split()[0] for key in exports)
    ]
    fill("serving.md", exports=table(["Policy", "kB", "Batch of 1, µs", "Of 256, µs"], lines))
    draw_chart()


if __name__ == "__main__":
    main()
