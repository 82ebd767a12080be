"""Tables, charts and a verdict from the results of a sweep, for a terminal, a browser or a notebook."""

from lightning_lockstep.experiments.report.charts import figures
from lightning_lockstep.experiments.report.comparison import Comparison, job_folders, load
from lightning_lockstep.experiments.report.files import write
from lightning_lockstep.experiments.report.tables import table
from lightning_lockstep.experiments.report.terminal import print_summary, publish
from lightning_lockstep.experiments.report.verdicts import verdict

__all__ = ["Comparison", "figures", "job_folders", "load", "print_summary", "publish", "table", "verdict", "write"]
