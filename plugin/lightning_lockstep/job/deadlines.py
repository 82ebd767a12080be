"""How long each stage of a job's end may take. Every grace period is here, so that they can be kept in step.

The heartbeats tell every rank of a failure at once. Counted from that moment, a stop takes less than 10 s:

1. After `SETTLE_S`, the rank's collectives are aborted and the cause is raised in its main thread.
2. After `LEAVE_S`, a rank that is still in the Trainer call exits by force. If its process must live on, as a
   notebook's must, it kills the ranks that it started instead.
3. A rank that has left the call gets `EXIT_S` more for Python's exit, and at least until `EXIT_BY_S`.
4. After `ORPHAN_S`, the backstop kills the ranks that have lost their leader and cannot end themselves.

`LEAVE_S` does not run while a rank writes a checkpoint, or works towards a point at which it can save a rescue.
"""

# The time to finish a weight update, or to raise the same error as the rank that failed first.
SETTLE_S = 0.5
LEAVE_S = 6.0
EXIT_S = 3.0
# A leader may first wait `EXIT_S` for the ranks that it started. Proving a deadlock takes 4 s, so that stop takes 9 s.
EXIT_BY_S = EXIT_S + 2
# A rank that can still run Python has ended itself by then, and has printed the cause.
ORPHAN_S = LEAVE_S + 2

# With `rescue_dir`, a rank gets this long to reach a point that it can save, and as long again to write the file.
POSTPONE_S = 15.0
ORPHAN_WITH_RESCUE_S = 2 * POSTPONE_S

# How long a rank whose collective broke waits for rank 0 to say why.
CAUSE_S = 4.0
# How long a leader waits for the exit code of a rank whose heartbeat has ended.
EXIT_CODE_S = 0.5
# How long a forced exit waits for its output to be flushed, and a leader for a killed rank to be gone.
FLUSH_S = 0.5
KILL_S = 5.0

# A device that is merely behind its host gets this long to finish its collectives. Their abort gets its own time.
DEVICE_DRAIN_S = 1.5
DEVICE_ABORT_S = 3.0
# How long an error of NCCL's is held back. NCCL also fails when a peer has, and then that peer's own cause says more.
NCCL_ERROR_S = 2.0

# A fresh rank that has done its work waits `THREADS_S` for the user's threads. An alarm ends it after `FRESH_EXIT_S`,
# whatever its exit handlers do. Its leader waits a little longer than that before it kills the rank.
THREADS_S = 2.0
FRESH_EXIT_S = 10
CLEAN_EXIT_S = FRESH_EXIT_S + 2

# After a failure, the parameter server is ended unless it answers by then. The trainers still need time to leave.
SERVER_RELEASE_S = LEAVE_S - 2
# How long the trainers and the server wait for each other as they shut RPC down after a call that went well.
RPC_SHUTDOWN_S = 8.0
# How long rank 0 waits for the store when it tells a launcher's extra rank whether it is needed as the server.
SERVER_INVITATION_S = 10.0
# A scheduler's SIGTERM reaches every process within this time.
SIGTERM_SPREAD_S = 1.0
