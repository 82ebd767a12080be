from lightning_lockstep.health import stragglers
from lightning_lockstep.health.stragglers import Lateness, Tally, describe_straggler


def test_a_slow_rank_never_costs_more_than_the_fit_took(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stragglers.time, "perf_counter", lambda: now[0])
    waiting, slow = Lateness(0), Lateness(0)
    for step in range(1, 11):
        now[0] = step
        waits_s = [waiting.own_wait_s(1.5 * step), slow.own_wait_s(0)]  # two threads waited at once
        for lateness, own_s in zip((waiting, slow), waits_s, strict=True):
            lateness.note(own_s, sum(waits_s), 2)
    report = describe_straggler([waiting.ended(), slow.ended()])
    assert "Rank 1 was the slowest in 10 of 10 steps, and waiting for it cost 10.0 s of 10.0 s" in report


def test_a_rank_is_named_only_if_it_is_steadily_late_and_that_matters():
    prompt = Tally(steps=10, steps_late=0, cost_s=0, elapsed_s=2)
    assert describe_straggler([prompt, Tally(10, 5, 1.0, 2)]) is None
    assert describe_straggler([prompt, Tally(10, 10, 1.0, 100)]) is None
    assert "cost 1.0 s of 2.0 s" in describe_straggler([prompt, Tally(10, 10, 1.0, 0.9)])
