"""`verify`, which checks that N ranks match one process. `diagnosis.py` has its experiments in order."""
