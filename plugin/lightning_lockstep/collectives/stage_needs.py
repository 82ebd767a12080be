"""What each stage's collectives need of its batches: padding, equal sizes, or nothing.

Most steps make no collective, and then each rank runs on the samples that it has. Two findings change that for the rest
of the run:

- If a call's shapes follow the batch size, the stage's ragged batches are *padded* with repeated samples.
- If a call may assume equal batches, as a mean of the ranks' means does, `balance_by` leaves the stage *unbalanced*.

A rank reports its findings in the record that ends a batch, so all ranks act on them from the same batch on.
"""

from collections.abc import Iterable

from lightning_lockstep.collectives.batch import Batch, Stage
from lightning_lockstep.comm.records import Field, Fields, Parts, summed
from lightning_lockstep.job.notices import Notices

_FINDINGS = Field("the user's collectives", 5)


class StageNeeds:
    """Keeps the findings about each stage. It never communicates by itself.

    Attributes:
        has_been_ragged: The ranks have had different numbers of samples, or a loader may give them such at any time.
        balanced_stage: The stage of the latest batches, if `balance_by` has balanced any of them.
    """

    def __init__(self, always_pads: bool, notices: Notices) -> None:
        self._always_pads = always_pads
        self._notices = notices
        # All ranks agree on these.
        self.has_been_ragged = False
        self.balanced_stage: Stage | None = None
        self._padded_stages: set[Stage] = set()
        self._unbalanced_stages: set[Stage] = set()
        self._seen_stages: set[Stage] = set()
        self._communicating_stages: set[Stage] = set()
        self._stages_dropping_repeats: set[Stage] = set()
        self._latest_batch: Batch | None = None
        # This rank has found these, and tells the others at the end of the batch.
        self._padding_requests: set[Stage] = set()
        self._equal_batch_requests: set[Stage] = set()

    # What is known so far

    def pads(self, stage: Stage) -> bool:
        return self._always_pads or stage in self._padded_stages

    def wants_padding(self, stage: Stage) -> bool:
        """Whether a collective has shown that the stage needs padding, even if only this rank knows that yet."""
        return stage in self._padding_requests or stage in self._padded_stages

    def is_left_unbalanced(self, stage: Stage) -> bool:
        return stage in self._unbalanced_stages

    def needs_equal_batches(self, stage: Stage) -> bool:
        return self.is_left_unbalanced(stage) or self.pads(stage)

    def has_seen(self, stage: Stage) -> bool:
        """Whether a batch of the stage has ended on this rank."""
        return stage in self._seen_stages

    def may_communicate(self, batch: Batch) -> bool:
        """Whether the user's code has made a collective in this batch, or in an earlier one of its stage."""
        return batch.calls > 0 or batch.stage in self._communicating_stages

    def is_known_silent(self, stage: Stage) -> bool:
        """Whether the stage has had batches, and no rank has made a collective in any of them."""
        return self.has_seen(stage) and stage not in self._communicating_stages

    # Findings that all ranks have together

    def pad_from_now_on(self, stages: Iterable[Stage]) -> None:
        """All ranks call this with the stages that were padded in the run that they resume."""
        self._padded_stages.update(stages)

    def unbalance_from_now_on(self, stages: Iterable[Stage]) -> None:
        """All ranks call this with the same stages."""
        self._unbalanced_stages.update(stages)

    def expect_ragged_batches(self) -> None:
        """All ranks call this for a loader that may give ragged batches.

        A hook or a Fabric loop can read such a loader with no exchange, in which case no record would tell of them.
        """
        self.has_been_ragged = True

    def note_dropped_repeats(self, stage: Stage) -> None:
        """All ranks call this for an evaluation that leaves out the repeats with which its DistributedSampler pads."""
        self._stages_dropping_repeats.add(stage)

    def note_mean_after_batches(self, what: str) -> None:
        """All ranks call this when `what` pools their own results of the latest batches, perhaps as a mean of means."""
        stage = self.balanced_stage
        if stage is None:
            return
        # Training stays balanced, since it is what balancing is for, and its weights do not depend on such a number.
        if stage is not Stage.TRAINING:
            self._unbalanced_stages.add(stage)
        self._notices.once(
            ("mean of means", stage),
            f"{what} pools the ranks' own results, and balance_by has given them unequal batches in {stage}. A mean of "
            "the ranks' or the batches' means is then biased. Use `self.log` in the step, a torchmetrics Metric or "
            "`lightning_lockstep.gather`." + ("" if stage is Stage.TRAINING else " Later passes are left unbalanced."),
        )

    def note_gather_after_batches(self) -> None:
        """All ranks call this when the user's code gathers with torch.distributed between batches.

        Code written for a DistributedSampler interleaves the ranks' outputs and cuts the repeats off by itself. So if
        the latest evaluation has left those repeats out, its later passes keep them.
        """
        latest = self._latest_batch
        if latest is None or latest.stage not in self._stages_dropping_repeats:
            return
        self._padded_stages.add(latest.stage)
        if latest.plan.is_ragged and not latest.plan.is_padded:
            self._notices.once(
                "repeats dropped",
                "Your DistributedSampler's repeats were left out, so the ranks have unequal numbers of outputs. Code "
                "that gathers them and counts on equal lengths, as `zip` does, loses samples. For that, pass "
                'last_batch="pad". Later passes keep the repeats.',
            )

    # Findings of this rank alone, which take effect when the batch has ended

    def request_padding(self, stage: Stage) -> None:
        self._padding_requests.add(stage)

    def request_equal_batches(self, stage: Stage) -> None:
        self._equal_batch_requests.add(stage)

    def findings(self, batch: Batch) -> Fields:
        """What this rank puts in the record that ends the batch. `learn` reads the ranks' sum of it."""
        needs_padding = self.wants_padding(batch.stage)
        needs_equal_batches = batch.stage in self._equal_batch_requests
        return {
            _FINDINGS: (batch.calls > 0, batch.sent_values, needs_padding, needs_equal_batches, batch.plan.is_ragged)
        }

    def learn(self, batch: Batch, parts: Parts) -> None:
        """All ranks call this with the record that ended the batch."""
        communicated, sent_values, needs_padding, needs_equal_batches, was_ragged = summed(parts, _FINDINGS.name)
        self.note_end(batch)
        self.has_been_ragged |= was_ragged > 0
        if communicated:
            self._communicating_stages.add(batch.stage)
        if needs_padding:
            self._padded_stages.add(batch.stage)
        if needs_equal_batches:
            self._unbalanced_stages.add(batch.stage)
        if batch.plan.is_ragged and not self._always_pads:
            self._mention_padding(batch, sent_values > 0)

    def note_end(self, batch: Batch) -> None:
        """Call this in the place of `learn` for a batch that ends without a record."""
        self._seen_stages.add(batch.stage)
        self._latest_batch = batch
        if batch.plan.is_balanced:
            self.balanced_stage = batch.stage
        elif batch.stage is not self.balanced_stage:
            self.balanced_stage = None

    def _mention_padding(self, batch: Batch, sent_values: bool) -> None:
        stage, plan = batch.stage, batch.plan
        if plan.is_padded:
            self._notices.once(
                "padding",
                f"{stage} makes collectives whose shapes follow the batch size, so a ragged batch is padded with "
                "repeated samples, as under ddp. Such a step is not exactly one process's. drop_last=True avoids it, "
                "and so does `lightning_lockstep.gather(x)` in the place of an all_gather.",
            )
        elif sent_values and 0 in plan.counts:
            self._notices.once(
                "padding",
                f"{stage} makes collectives, so a rank that has run out of samples is padded with another rank's "
                "batch. Its loss and logged values do not count, but what it passes to a collective does.",
            )
