"""Dropping a training batch on all ranks, since a hook on one of them has asked for that before the step."""

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.engine.records import Accumulation, Stage, StepRecord
from lightning_lockstep.engine.step import Engine


def decline(engine: Engine, wish: bool, accumulation: Accumulation | None) -> bool:
    """All ranks call this before the step. Returns whether they drop the batch now, as any of them may `wish`.

    In automatic optimization, which gives `accumulation`, only a rank that wishes it communicates here. If other ranks
    did not, all run the step and get `Outcome.CANCEL` from its backward, and from then on they ask each other first.
    """
    if accumulation is None or engine.has_cancelled or not engine.collectives.is_known_silent(Stage.TRAINING):
        return any(engine.agreement.exchange(Phase.FORWARD, wish))
    if not wish:
        return False
    engine.begin_attempt(accumulation)
    engine.set_phase(Phase.BACKWARD)
    declined = _tell_others(engine).declined
    engine.set_phase(Phase.FORWARD)
    if declined == engine.agreement.size:
        return True
    engine.batch.is_declined = engine.batch.is_standing_in = True
    return False


def _tell_others(engine: Engine) -> StepRecord:
    """Join the exchange that the other ranks will come to in their backward, with no gradients and no logged values."""
    record, rounds = StepRecord(declined=1), engine.rounds
    engine.take_logged()  # What the hooks have logged is dropped.
    if engine.attempt.totals_first:
        return engine.step_records.exchange(Phase.WEIGHTS, record, {})[0]
    rounds.begin(1 / engine.agreement.size, overlap=False)
    record, _ = rounds.send(record, {}, contributes=False)
    rounds.cancel()
    return record
