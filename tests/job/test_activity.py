import gc
import threading
import weakref

import torch

from lightning_lockstep.job.activity import Activity


def test_a_look_at_the_stack_does_not_keep_a_steps_tensors_alive():
    activity = Activity()

    def step():
        activations = torch.ones(3)
        watchdog = threading.Thread(target=activity.status)
        watchdog.start()
        watchdog.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
