"""What comes by torch's store or by gloo is unpickled only if a rank has signed it."""

import pytest

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.board import Board
from lightning_lockstep.comm.records import Part, object_field, object_in
from lightning_lockstep.errors import LockstepError
from tests.ranks import run_ranks
from tests.worlds import open_world_from_env


class Marker:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_message_under_another_key_is_not_unpickled(tmp_path):
    def work():
        world = open_world_from_env()
        agreement = Agreement.of(world, "distributed")
        board = Board(agreement)
        if world.rank:
            world.signing_key = b"not the job's"
        board.post(str(world.rank), Marker(tmp_path / "by the store"))
        with pytest.raises(LockstepError, match="not signed"):
            board.take(str(1 - world.rank), "a test")
        with pytest.raises(LockstepError, match="not signed"):
            agreement.exchange("a test", Marker(tmp_path / "by gloo"))

    run_ranks(work)
    assert not list(tmp_path.iterdir())


def test_an_object_in_a_record_under_another_key_is_not_unpickled(tmp_path):
    field, numbers = object_field("order", Marker(tmp_path / "by a sum"), 0, b"the sender's")
    part = Part(field, None, numbers.astype(float), 1)
    with pytest.raises(LockstepError, match="not signed"):
        object_in(part, b"the job's")
    assert not list(tmp_path.iterdir())
    object_in(part, b"the sender's")
    assert (tmp_path / "by a sum").exists()
