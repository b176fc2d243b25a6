"""Forecast the speed of published training runs, and whether they fit.

python benchmarks/forecast.py RUNS.csv

It prints `id,tokens_per_s,status`. The columns of RUNS.csv are described in benchmarks/published/README.md.
"""

import argparse
import csv
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["JAX_PLATFORMS"] = "cpu"

from benchmarks.published.rows import RUNS, Run, doubts, read_rows
from benchmarks.published.software import Habits
from benchmarks.published.stack import best_outcome
from jaxmoai.errors import JaxMoaiError


def print_forecasts(path: Path) -> bool:
    """A row that cannot be read gets empty cells and a message, and the others go on."""
    rows, writer, all_read = read_rows(path), csv.writer(sys.stdout, lineterminator="\n"), True
    writer.writerow(["id", "tokens_per_s", "status"])
    for row in rows:
        try:
            run = Run.of(row)
            outcome = best_outcome(run.shape, run.cluster, run.methods, Habits())
        except JaxMoaiError as error:
            print(f"Row {row['id']!r:.60}: {error}", file=sys.stderr)
            writer.writerow([row["id"], "", ""])
            all_read = False
        else:
            sys.stderr.writelines(f"Row {row['id']!r:.60}: {doubt}\n" for doubt in doubts(row))
            writer.writerow([row["id"], *((f"{outcome.tokens_per_s:.1f}", "ok") if outcome.fits else ("", "oom"))])
    return all_read


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="?", default=RUNS, metavar="RUNS.csv")
    try:
        return 0 if print_forecasts(parser.parse_args().runs) else 2
    except JaxMoaiError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
