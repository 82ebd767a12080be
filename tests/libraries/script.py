"""`python -m tests.libraries.script LIBRARY` runs that job as a plain script, and saves each rank's result."""

import os
import sys

import torch

import lightning_lockstep  # noqa: F401
from tests.libraries.models import job

if __name__ == "__main__":
    result = job(sys.argv[1]).run(2)
    torch.save(result, f"rank{os.environ['LOCAL_RANK']}.pt")
