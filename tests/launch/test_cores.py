import pytest

from lightning_lockstep.job.rendezvous import Member
from lightning_lockstep.launch.cores import thread_share


@pytest.mark.parametrize(
    ("places", "usable_cores", "shares"),
    [
        pytest.param([("a", range(16))] * 3, 16, [5, 5, 5], id="one machine"),
        pytest.param([("a", range(16))] * 2, 8, [4, 4], id="hyperthreads or a quota"),
        pytest.param([("a", range(4)), ("a", range(4, 8))], 64, [4, 4], id="pinned by a scheduler"),
        pytest.param([("a", range(8)), ("b", range(8)), ("b", range(8))], 8, [8, 4, 4], id="two machines"),
        pytest.param([("a", range(2))] * 3, 2, [1, 1, 1], id="more ranks than cores"),
    ],
)
def test_thread_share(places, usable_cores, shares):
    members = {r: Member(r, len(places), "", host, host, list(cores)) for r, (host, cores) in enumerate(places)}
    assert [thread_share(members, rank, usable_cores) for rank in range(len(members))] == shares
