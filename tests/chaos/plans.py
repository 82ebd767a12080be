"""What goes wrong in a round, and what must then be seen."""

import random
from dataclasses import dataclass

# The job commits these itself, at a given step. Each maps to what the last lines must say.
INNER_FAULTS = {
    "exception": r"Rank {rank} raised ValueError: injected",
    "crash": r"Rank {rank} .*(SIGSEGV|died)",
    "early_exit": r"parted ways",
    "lone_save": r"(?s)parted ways.*save_checkpoint",
    "lone_collective": r"(?s)parted ways.*all_reduce",
    "kill_in_save": r"Rank 0 .*(SIGKILL|died|gone)",
    "full_disk": r"Rank 0 raised OSError.*not saved",
    "nan": r"(?i)rank {rank}.*step|step.*rank {rank}",
    "drift": r"net\.0\.weight",
    "should_stop": None,
}
# The supervisor sends these at an arbitrary moment.
OUTER_FAULTS = {
    "sigkill": r"Rank {rank} .*(SIGKILL|died|gone)",
    "sigkill_worker": r"Rank {rank} raised .*DataLoader worker",
    "sigterm": None,
    "sigterm_all": None,
    "ctrl_c": r"interrupt",
}
HOOKS = ("on_train_batch_start", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end")
STARTS = {"external": 48, "fork": 48, "fresh": 2, "script": 2}  # the last two pay for new interpreters


@dataclass(frozen=True)
class Plan:
    fault: str
    start: str
    transport: str
    size: int
    rank: int
    step: int
    hook: str
    delay_s: float
    workers: int

    @property
    def last_words(self):
        pattern = (INNER_FAULTS | OUTER_FAULTS)[self.fault]
        return pattern and pattern.format(rank=self.rank)


def draw_plans(rounds, seed, starts=tuple(STARTS)):
    """Every kind of fault comes up equally often, and all else is random."""
    generator = random.Random(seed)
    faults = []
    while len(faults) < rounds:
        kinds = [*INNER_FAULTS, *OUTER_FAULTS]
        faults += generator.sample(kinds, len(kinds))
    return [_draw(generator, fault, starts) for fault in faults[:rounds]]


def _draw(generator, fault, starts):
    size = generator.choice((2, 2, 3))
    return Plan(
        fault=fault,
        start=generator.choices(starts, [STARTS[start] for start in starts])[0],
        transport=generator.choice(("shared_memory", "distributed")),
        size=size,
        rank=0 if fault in ("kill_in_save", "full_disk") else generator.randrange(size),
        step=generator.randrange(14),
        hook=generator.choice(HOOKS),
        delay_s=round(generator.uniform(0, 0.4), 3),
        workers=1 if fault == "sigkill_worker" else generator.choice((0, 0, 1)),
    )
