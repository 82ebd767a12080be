"""What a step returns beside its loss, for a rank whose own step returned nothing."""

from typing import Any

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.rows import take_rows
from lightning_lockstep.engine.step import Engine


def empty_extras(engine: Engine, extras: dict[str, Any]) -> dict[str, Any]:
    """All ranks call this. One without `extras` gets those of the first rank that has any, with no samples in them."""
    own = {}
    for key, value in extras.items():
        try:
            own[key] = objects.pack(0 if key == "weight" else take_rows(value, engine.batch.plan.rows, []))
        except Exception:  # A value that cannot be pickled arrives as None.
            own[key] = objects.pack(None)
    first = next(filter(None, engine.agreement.exchange(Phase.WEIGHTS, own)))
    return {} if extras else {key: objects.unpack(value) for key, value in first.items()}
