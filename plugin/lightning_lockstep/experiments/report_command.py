"""The `lockstep-report` command. It stands outside `report`, which cannot be imported without the extra."""

import argparse
import sys
from pathlib import Path

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.experiments.extra import require_extra


def main() -> None:
    parser = argparse.ArgumentParser(prog="lockstep-report", description="Rebuild a report from its jobs' results.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="a sweep's folder, or any folder with runs under it")
    folder = parser.parse_args().folder
    require_extra()
    from lightning_lockstep.experiments import report

    try:
        report.publish(report.load(folder), folder)
    except (LockstepError, OSError) as error:
        sys.exit(f"Error: {error}")
