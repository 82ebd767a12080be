"""Running a module's forward call on several devices of one process: scatter, replicate, run in threads, gather.

The step itself runs on the *root* device. The `splitter` catches its calls to the modules in `targets`. The first time
that it sees a kind of call, it makes a `proof` on a few samples that splitting does not change the result. Then `call`
cuts the arguments into a *chunk* for each device, runs a *replica* of the module on each, and joins the outputs.
"""
