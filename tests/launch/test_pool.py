import os
import tempfile

import psutil
import pytest
import torch

from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.launch.pool import pool_for

pytestmark = pytest.mark.interpreters


def test_each_call_gets_a_new_copy_and_nothing_has_a_name_that_others_could_open(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def add_one(tensor):
        named_sockets = [each.laddr for each in psutil.Process().net_connections("all") if each.laddr]
        return tensor.add_(1).sum().item(), named_sockets

    with pool_for(torch.zeros(100_000), {}) as pool:
        assert pool.run([add_one]) + pool.run([add_one, add_one]) == [(100_000, [])] * 3
        assert not list(tmp_path.iterdir())


def test_a_death_is_reported_with_the_output_that_was_kept_from_the_screen(capsys):
    def die(_):
        print("last words")
        os._exit(3)

    with pool_for(None, {}) as pool, pytest.raises(RankFailedError, match=r"Process 1 ended with code 3.*\nlast words"):
        pool.run([str, die])
    assert "last words" not in capsys.readouterr().out
