"""How long each stage of a job's end may take. The later stages follow from the earlier ones.

The heartbeats tell every rank of a failure at once. Counted from there, a stop takes less than 10 s:

1. At `SETTLE_S`, the rank's waits are broken and the cause is raised in its main thread.
2. At `LEAVE_S`, a rank that is still in the Trainer call ends itself, or kills the ranks that it started.
3. One that has left the call has `EXIT_S` more for Python's exit. So have the ranks that it started.
4. At `ORPHAN_S`, the backstop kills those that cannot end themselves and have lost the rank that started them.

While a rank writes a checkpoint, or works towards one that it can rescue, its `LEAVE_S` has yet to start.
"""

SETTLE_S = 0.5  # to finish a weight update, or to raise the same error by itself
LEAVE_S = 6.0
EXIT_S = 3.0
ORPHAN_S = LEAVE_S + 2  # A rank that still runs Python has ended itself by then, and has printed the cause.

POSTPONE_S = 15.0  # to reach a point that can be rescued
ORPHAN_WITH_RESCUE_S = 2 * POSTPONE_S  # It has as long again to write the file.

CAUSE_S = 4.0  # for rank 0 to say why a collective broke
EXIT_CODE_S = 0.5  # for a dead rank's parent to learn how it died
CLEAN_EXIT_S = 4 * EXIT_S  # Without a failure, a rank's own threads and exit handlers get longer.
