"""`verify`: the promise, tried on the user's own module. `diagnosis.py` has the experiments in order."""
