import pytest

from lightning_lockstep.losses.recording.tape import Tape


@pytest.fixture(autouse=True)
def _rules_must_cope(monkeypatch):
    """A rule that raises would otherwise only make a notice."""

    def give_up(self, call, error):
        raise error

    monkeypatch.setattr(Tape, "give_up", give_up)
