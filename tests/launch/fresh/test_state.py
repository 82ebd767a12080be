import logging
import os
import random
import sys
import threading
import warnings
from logging.handlers import BufferingHandler, RotatingFileHandler

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import OmegaConf

from lightning_lockstep.errors import ConfigurationError


def test_a_rank_has_the_callers_present_surroundings(in_rank, monkeypatch, tmp_path):
    monkeypatch.setenv("GONE", "1")
    in_rank(int)
    monkeypatch.delenv("GONE")
    monkeypatch.setenv("NEW", "2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "lr=1"])

    def look():
        variables = [os.environ.get(name) for name in ("GONE", "NEW", "LOCAL_RANK")]
        return variables, os.getcwd(), sys.path[0], sys.argv, rank_zero_only.rank, torch.get_num_threads()

    assert in_rank(look, threads=2) == ([None, "2", "1"], str(tmp_path), str(tmp_path), ["train.py", "lr=1"], 1, 2)


def test_generators_go_on_from_where_the_callers_are(in_rank):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.initial_seed()

    draw()
    assert in_rank(draw) == draw()


def test_torch_settings_reach_one_call_and_not_the_next(in_rank, monkeypatch):
    def look():
        return (
            torch.get_float32_matmul_precision(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cudnn.benchmark,
        )

    try:
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True, warn_only=True)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        assert in_rank(look) == ("medium", torch.float64, True, True, True)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
        monkeypatch.undo()
    assert in_rank(look) == look()


def test_resolvers_work_and_one_that_cannot_travel_fails_only_when_used(in_rank):
    lock = threading.Lock()
    OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
    OmegaConf.register_new_resolver("locked", lambda: lock.locked())
    config = OmegaConf.create({"a": "${twice:4}", "b": "${locked:}"})

    def look():
        try:
            return config.b
        except Exception as error:
            return config.a, str(error)

    try:
        value, message = in_rank(look)
    finally:
        OmegaConf.clear_resolver("twice")
        OmegaConf.clear_resolver("locked")
    assert value == 8
    assert ConfigurationError.__name__ in message
    assert "'locked' could not be sent" in message


@pytest.mark.parametrize("console", [False, True])
def test_a_ranks_records_go_once_to_its_own_log_in_the_job_folder(in_rank, tmp_path, monkeypatch, console):
    logger = logging.getLogger("fresh.job")
    handlers = [logging.FileHandler(tmp_path / "app.log"), *([logging.StreamHandler(sys.stdout)] if console else [])]
    for handler in handlers:
        handler.setFormatter(logging.Formatter("<%(message)s>"))
    monkeypatch.setattr(logger, "handlers", handlers)
    monkeypatch.setattr(logger, "propagate", False)
    logger.setLevel(logging.INFO)
    in_rank(lambda: (logger.info("kept"), logger.debug("dropped")), log_dir=tmp_path)
    handlers[0].close()
    assert (tmp_path / "rank_1.log").read_text() == "<kept>\n"
    assert (tmp_path / "app.log").read_text() == ""


def test_records_reach_the_callers_file_and_are_printed_in_place_of_other_handlers(in_rank, tmp_path, capsys):
    logger = logging.getLogger("fresh.own")
    logger.handlers = [RotatingFileHandler(tmp_path / "own.log"), BufferingHandler(9), logging.NullHandler()]
    logger.handlers[0].addFilter(lambda record: record.msg != "printed")
    logger.addFilter(lambda record: record.msg != "dropped")
    logger.setLevel(logging.INFO)
    in_rank(lambda: [logger.info(text) for text in ("both", "printed", "dropped")])
    while logger.handlers:
        logger.handlers.pop().close()
    assert (tmp_path / "own.log").read_text() == "both\n"
    assert capsys.readouterr().err == "both\nprinted\n"


def test_warning_filters_apply_without_importing_their_categories(in_rank):
    from sklearn.exceptions import ConvergenceWarning

    class Local(UserWarning):
        pass

    def look():
        raised = []
        for text, category in [("loud", UserWarning), ("calm", UserWarning), ("calm", Local)]:
            try:
                warnings.warn(text, category, stacklevel=1)
            except Warning:
                raised.append((text, category.__name__))
        return raised, "sklearn.exceptions" in sys.modules

    imported_anyway = in_rank(look)[1]
    warnings.filterwarnings("error", message="loud")
    warnings.filterwarnings("error", category=Local)
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    assert in_rank(look) == ([("loud", "UserWarning"), ("calm", "Local")], imported_anyway)


def test_a_warning_that_the_caller_has_shown_is_not_shown_again(in_rank):
    def warn(text):
        warnings.warn(text, FutureWarning, stacklevel=1)

    def look():
        with warnings.catch_warnings(record=True) as shown:
            warn("old (1)")
            warn("old (1) and new")
        return [str(warning.message) for warning in shown]

    with warnings.catch_warnings(record=True):
        warnings.resetwarnings()
        warn("old (1)")
        assert in_rank(look) == ["old (1) and new"]
        warnings.simplefilter("always")
        assert in_rank(look) == ["old (1)", "old (1) and new"]
