"""A job of ranks: how they meet, their process groups, the watchdog, and how they end.

Most code needs only `world.World`, which `lifetime` opens and closes, and `notices`. Behind those:

- Meeting. In the `rendezvous` the ranks find one of torch's `stores`, and each opens a `heartbeat` to rank 0. It goes
  through `listeners`, on one of the machine's `interfaces`, and brings the key for `signatures`.
- Groups. `groups` makes them on one of the `backends`, and connects large ones only to their `neighbours`. `sockets`
  looks at the connections that torch holds for them.
- Watching. Each rank's `watchdog` reports its `activity`, which is read from its `stacks` and its `device_calls`. On
  rank 0, the `deadlock_detector` judges the reports. A failure of any kind becomes one of the `causes`.
- Ending. `interrupts` raises the cause in the main thread, and `device_queue` frees the device. `ending` prints the
  cause and sets the exit code, and `processes` ends what lingers. If a rank is killed, the `backstop` ends the ranks
  that it started, and its loaders' `workers` end themselves. `deadlines` has the time that each stage gets.
"""
