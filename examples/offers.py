"""From a CSV of customers' visits to a served policy that chooses offers, and its worth."""

import csv
import datetime
import json
import math
import random
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tfagents_lite as tfl

Row = dict[str, Any]
OFFERS, GAMMA = ["none", "voucher", "gift"], 0.95


def staff(row: Row, chance: random.Random) -> tuple[str, float]:
    """The old policy: vouchers for big spenders, and anything at all on half of the visits."""
    usual = "voucher" if (row["spent"] or 0) > 60 else "none"
    offer = chance.choice(OFFERS) if chance.random() < 0.5 else usual
    return offer, 0.5 / len(OFFERS) + 0.5 * (offer == usual)


def visits(
    customers: int, seed: int, policy: Callable[[Row, random.Random], tuple[str, float]] = staff
) -> Iterator[Row]:
    """A year in a made-up shop. The young like vouchers, and gifts keep those in the north."""
    chance = random.Random(seed)
    for customer in range(customers):
        age, region = chance.randint(18, 75), chance.choice(["north", "south", "east"])
        spent = None
        for month in range(1, 13):
            row: Row = {"age": age, "region": region, "spent": spent}
            offer, propensity = policy(row, chance)
            lift = {"none": 0, "voucher": 45 - age, "gift": 5}[offer]
            spent = round(max(chance.gauss(50 + lift, 12), 0), 2)
            profit = 0.3 * spent - {"none": 0, "voucher": 1, "gift": 3}[offer]
            left = chance.random() < (0.03 if (offer, region) == ("gift", "north") else 0.15)
            when = {"customer": f"C{customer:05}", "date": datetime.date(2025, month, 15)}
            outcome = {"offer": offer, "profit": round(profit, 2), "left": left}
            yield when | row | outcome | {"propensity": round(propensity, 4)}
            if left:
                break


def write_visits(path: str, customers: int, seed: int) -> None:
    rows = list(visits(customers, seed))
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def true_return(act: Callable[[Row], str], customers: int = 1000) -> float:
    """Only a made-up shop can tell this. December's visit is no step, as nothing follows it."""
    rows = visits(customers, 99, lambda row, _: (act(row), 1))
    paid = (x["profit"] * GAMMA ** (x["date"].month - 1) for x in rows if x["date"].month < 12)
    return math.fsum(paid) / customers


if __name__ == "__main__":
    write_visits("visits.csv", customers=10_000, seed=0)

    data = tfl.Dataset.from_table(
        "visits.csv",
        observation=["age", "region", "spent"],
        action="offer",
        reward="profit",
        episode="customer",
        time="date",
        terminated="left",
        probability="propensity",
    )
    print(data)
    train, test = data.split(0.2, seed=0)
    agent = tfl.IQL(train, seed=0, gamma=GAMMA)
    agent.fit_offline(train, updates=20_000)
    estimate = tfl.estimate_return(agent, test, gamma=GAMMA)
    print(estimate)
    version = agent.export("runs/offers/savedmodel")
    policy = tfl.load_policy(version)
    score = true_return(policy.act)
    print(f"In the shop it earns {score:.0f}.")

    # A blank number is sent as NaN, which TF Serving reads although strict JSON has none.
    customer = {"age": 24, "region": "south", "spent": math.nan}
    request = json.dumps({"instances": [customer]})
    print(f"With TF Serving running {version.parent} as offers, ask it:")
    print(f"curl -d {shlex.quote(request)} http://localhost:8501/v1/models/offers:predict")
    print(json.dumps({"predictions": [policy.act(customer)]}))
