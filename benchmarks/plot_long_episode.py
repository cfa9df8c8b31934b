"""Draws error against age in the long episode, from a saved report. This is the README's plot.

rnncheck compare --modes ieee,tf32,tf32x3 --json report.json
python benchmarks/plot_long_episode.py report.json docs/error-against-age.png
"""

import argparse
from pathlib import Path

from rnncheck import InputError, Report
from rnncheck.atomic import replacing
from rnncheck.render.plots import long_episode
from rnncheck.verdict.rows import Rows


def draw(source: Path, target: Path) -> None:
    report = Report.load(source)
    kind = "svg" if target.suffix.lower() == ".svg" else "png"
    image = long_episode(Rows(report), report.workloads[0].name, kind) if report.workloads else None
    if image is None:
        raise InputError(f"the first workload of {source} has no long episode.")
    with replacing(target) as file:
        file.write(image)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", type=Path, help="saved with --json")
    parser.add_argument("image", type=Path, help="a .png or an .svg")
    arguments = parser.parse_args()
    try:
        draw(arguments.report, arguments.image)
    except InputError as error:
        parser.error(str(error))
