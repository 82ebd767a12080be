"""A seeded run that injects one fault into each of many small jobs: `python -m tests.chaos --rounds 200 --seed 0`."""
