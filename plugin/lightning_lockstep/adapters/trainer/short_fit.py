"""The Trainer's arguments for fits that are only checked or measured."""

from typing import Any

# It shows nothing and saves no checkpoint.
QUIET: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
# It also ends after its steps, whatever else the user's arguments ask for.
SHORT_FIT: dict[str, Any] = {**QUIET, **dict.fromkeys(("min_epochs", "min_steps", "max_time", "val_check_interval"))}
