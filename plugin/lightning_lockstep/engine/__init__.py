"""The step, from a batch's plan to its end. Nothing here imports Lightning."""
