"""A job of ranks: how they meet, their process groups, the watchdog, and how they end.

Most code needs only `world.World`, which `lifetime` opens and closes, and `notices`. A *leader* is the first rank of a
machine, if it has started that machine's other ranks. Those are its *children*. The other modules fall into four parts:

- Meeting. In the `rendezvous` the ranks find one of torch's `stores`, and each opens a `heartbeat` to rank 0. Rank 0
  accepts those with one of the `listeners`, on one of the machine's `interfaces`, and answers with the key for
  `signatures`.
- Groups. `groups` makes them on one of the `backends`, and connects large ones only to their `neighbours`. `sockets`
  looks at the connections that torch holds for them.
- Watching. Each rank's `watchdog` reports its `activity`, which is read from our own `waits`, its `stacks` and its
  `device_calls`. On rank 0, the `deadlock_detector` judges the reports. Any failure becomes one of the `causes`.
- Ending. `delivery` decides when the cause is raised in the main thread, `interrupts` sends the signal for that, and
  `device_queue` frees the device. `ending` prints the cause and sets the exit code, and `processes` ends what lingers.
  If a leader is killed, the `backstop` ends its children. A dead rank's DataLoader `workers` end themselves.
  `deadlines` has the time that each stage gets.
"""
