"""Lockstep against its peers on this machine: `python -m lightning_lockstep.experiments.benchmark`.

A *race* is one comparison. Each *contender* in it has processes of its own, which all live for the whole race. In each
*round* the contenders take one *turn* of a few steps, one after another, so that a slow spell of the machine affects
all alike. At the end each rank reports its *facts*, which are figures other than time, such as its memory.
"""
