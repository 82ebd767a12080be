"""The step, from a batch's plan to its end. Nothing here imports Lightning.

Start at `Engine.closure` in `step.py`. These words come up throughout:

- A batch is *ragged* if the ranks have different numbers of samples in it.
- A *stand-in* is a rank that has no samples. It runs borrowed ones to keep step, and its results do not count.
- A *record* is what a rank sends in one exchange. See `comm/records.py`.
- A rank's *share* is the tensor that it differentiates in the place of its loss. See `losses/replay/shares.py`.
- A *window* is the micro-batches whose gradients are accumulated into one update.
"""
