"""The time and peak memory of `Dataset.from_table`, each in a new process; keep the machine idle.

python benchmarks/tables.py [ROWS ...]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS = Path(__file__).resolve().parent / "results" / "tables.json"
# Ten visits a customer, each customer's far apart in the file and not in order of time.
LOG = """
SELECT 'c' || i % ($rows // 10) AS customer,
    TIMESTAMP '2024-01-01' + to_days((i // ($rows // 10) * 7 % 10)::INT)
        + to_seconds(hash(i, 0) % 86400) AS date,
    18 + hash(i, 1) % 60 AS age,
    ['north', 'south', 'east', 'west'][1 + (hash(i, 2) % 4)::INT] AS region,
    CASE WHEN hash(i, 3) % 10 > 0 THEN hash(i, 4) % 100000 / 100 END AS spent,
    ['none', 'voucher', 'call'][1 + (hash(i, 5) % 3)::INT] AS offer,
    hash(i, 6) % 5000 / 100 AS profit,
    (1 + hash(i, 7) % 9) / 10 AS propensity
FROM range($rows) AS rows(i)
"""


def write(path: str, rows: str) -> None:
    import duckdb

    log = duckdb.sql(LOG.replace("$rows", str(int(rows))))
    (log.write_csv if path.endswith(".csv") else log.write_parquet)(path)


def peak_megabytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / 1e6 * (1 if sys.platform == "darwin" else 1024))


def measure(path: str) -> None:
    from tfagents_lite import Dataset

    imported, began = peak_megabytes(), time.perf_counter()
    data = Dataset.from_table(
        path,
        observation=["age", "region", "spent"],
        action="offer",
        reward="profit",
        episode="customer",
        time="date",
        probability="propensity",
    )
    loaded, peak = time.perf_counter(), peak_megabytes()
    data.row_ids()
    figures = {
        "seconds": round(loaded - began, 1),
        "peak_megabytes": peak,
        "megabytes_after_import": imported,
        "row_ids_seconds": round(time.perf_counter() - loaded, 1),
    }
    print(json.dumps(figures))


def main(sizes: list[int]) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for rows in sizes:
        for kind in ("csv", "parquet"):
            with tempfile.TemporaryDirectory() as folder:
                command, path = [sys.executable, __file__], f"{folder}/log.{kind}"
                subprocess.run([*command, "write", path, str(rows)], check=True)
                figures = json.loads(subprocess.check_output([*command, "measure", path]))
            results[f"{kind} {rows}"] = figures
            print(kind, rows, figures)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    if step := {"write": write, "measure": measure}.get("".join(sys.argv[1:2])):
        step(*sys.argv[2:])
    else:
        main([int(x) for x in sys.argv[1:]] or [1_000_000, 10_000_000])
