import pickle

import pytest

from lightning_lockstep.launch.fresh import start_ranks


@pytest.fixture
def in_rank(tmp_path):
    """Call a function in one fresh rank, and return its value."""

    def call(function, *, threads=1, log_dir=None):
        result = tmp_path / "result.pickle"
        (rank,) = start_ranks(
            lambda: result.write_bytes(pickle.dumps(function())),
            [{"LOCAL_RANK": "1"}],
            threads=threads,
            roots={},
            log_dir=log_dir,
        )
        assert rank.wait(60) == 0
        return pickle.loads(result.read_bytes())

    return call
