"""`verify`, which checks that N ranks match one process. `diagnosis.py` has its experiments in order.

A *trial* is a short fit of a copy of the module on the ranks, which note their samples. One process then fits another
copy on the same samples, and is the *reference*. `Conditions` switch causes of a difference off in both fits, and a
`Variation` changes the reference alone.
"""
