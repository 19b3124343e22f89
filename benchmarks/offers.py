"""Learning and judging on simulated logs of offers: the tables of that name in docs/results.md.

python benchmarks/offers.py digits    # measures this row again
python benchmarks/offers.py           # measures whatever has no result yet
"""

import dataclasses
import itertools
import os
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import trials
from gymnasium import spaces
from simulated import GAMMA, Shop

import tfagents_lite as tfl
from tfagents_lite.cli.process import prepare_process

RESULTS = Path(__file__).parent / "results" / "offers.jsonl"
Figures = dict[str, float]
WORLDS, LOGS_PER_WORLD, SEEDS, DIGITS = range(20), 10, range(5), range(30)
LENGTHS, KINDS = {"step": 1, "episodes": 10}, {"discrete": False, "continuous": True}
# The share of random offers, or the deviation of the noise on an action from -1 to 1.
GOOD, POOR = {"discrete": 0.8, "continuous": 0.4}, 0.05
INTERVALS = {
    f"{length}_{kind}_{overlap}": Shop(0, KINDS[kind], LENGTHS[length], exploring, skill=0.6)
    for length, kind in itertools.product(LENGTHS, KINDS)
    for overlap, exploring in (("good", GOOD[kind]), ("poor", POOR))
}
LEARNERS = {
    ("step", "discrete"): ("Bandit", "IQL", "DQN"),
    ("step", "continuous"): ("IQL", "TD3"),
    ("episodes", "discrete"): ("IQL", "DQN"),
    ("episodes", "continuous"): ("IQL", "TD3"),
}
LEARNING = {
    f"{name}_{length}_{kind}_{width}": (name, Shop(0, KINDS[kind], LENGTHS[length], *policy))
    for (length, kind), names in LEARNERS.items()
    for name in names
    for width, policy in (("broad", (GOOD[kind], 0)), ("narrow", (0.03 * KINDS[kind], 1)))
    if width == "broad" or length == "episodes" or name == "Bandit"
}


def intervals(shop: Shop) -> Figures:
    """Judges a policy that gains a tenth, or else the best. Half the logs lack probabilities."""
    old = shop.value(None, 40_000)
    skills = np.linspace(0, 1, 21)
    gains = np.array([shop.value(shop.rule(x), 4000) for x in skills]) / shop.value(None, 4000) - 1
    rule = shop.rule(np.interp(0.1, np.maximum.accumulate(gains), skills))
    truth, rows = shop.value(rule, 40_000), []
    for seed in range(LOGS_PER_WORLD):
        log = shop.log(5000 if shop.steps == 1 else 2000, seed, probabilities=seed % 2 == 0)
        found = tfl.estimate_return(shop.policy(rule), log, GAMMA, max_unsupported=1, verbose=0)
        rows.append(
            {
                "holds": found.interval[0] <= truth <= found.interval[1],
                "gain_holds": found.gain_interval[0] <= truth - old <= found.gain_interval[1],
                "half_width": np.ptp(found.gain_interval) / 2 / old,
                "better": found.verdict == "better",
                "error": found / truth - 1,
            }
        )
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]} | {
        "gain": truth / old - 1
    }


def learnt(name: str, shop: Shop) -> Figures:
    """From about 50,000 rows. A narrow log is of the best policy, and is cloned too."""
    log = shop.log(50_000 if shop.steps == 1 else 6500, probabilities=False)

    def score(method: str, updates: int) -> float:
        agent = getattr(tfl, name)(log, seed=0, **({} if name == "Bandit" else {"gamma": GAMMA}))
        getattr(agent, method)(log, updates, verbose=0)
        return shop.value(lambda seen: agent.predict(seen)["action"], 20_000)

    figures = {"old": shop.value(None, 20_000), "best": shop.value(shop.best, 20_000)}
    cloned = {"cloned": score("imitate", 20_000)} if shop.skill else {}
    return figures | cloned | {"score": score("fit_offline", 20_000)}


def digits(seed: int) -> Figures:
    """As in the Open Bandit Pipeline's example, but the forest that is judged never explores."""
    from sklearn import datasets, ensemble, linear_model, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    known, seen, taught, right = model_selection.train_test_split(
        images, labels, test_size=0.7, random_state=seed
    )
    old = linear_model.LogisticRegression(max_iter=10_000).fit(known, taught).predict(seen)
    forest = ensemble.RandomForestClassifier(100, max_depth=5, min_samples_leaf=10, random_state=0)
    new = forest.fit(known, taught).predict(seen)
    random, ended = np.random.default_rng(seed), np.ones(len(seen), bool)
    actions = np.where(random.random(len(seen)) < 0.4, old, random.integers(10, size=len(seen)))
    log = tfl.Dataset.from_arrays(
        *(seen, actions, actions == right, seen, ended, ~ended),
        probabilities=0.06 + 0.4 * (actions == old),
        observation_space=spaces.Box(0, 16, (64,)),
        action_space=spaces.Discrete(10),
    )
    answers = {tuple(image): label for image, label in zip(seen, new, strict=True)}
    found, truth = tfl.estimate_return(lambda x: answers[tuple(x)], log), np.mean(new == right)
    return {
        "error": abs(found / truth - 1),
        "holds": found.interval[0] <= truth <= found.interval[1],
    }


def recorded() -> trials.Results:
    return trials.newest(RESULTS, "row")


def measure(name: str, seed: int) -> None:
    prepare_process(1)
    if name in INTERVALS:
        figures = intervals(dataclasses.replace(INTERVALS[name], world=seed))
    elif name in LEARNING:
        figures = learnt(LEARNING[name][0], dataclasses.replace(LEARNING[name][1], world=seed))
    else:
        figures = digits(seed)
    trials.record(RESULTS, name, seed, **figures)


if __name__ == "__main__":
    seeds = dict.fromkeys(INTERVALS, WORLDS) | {"digits": DIGITS} | dict.fromkeys(LEARNING, SEEDS)
    trials.run(__doc__, measure, seeds, recorded(), per_process=10)
