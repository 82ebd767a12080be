"""Starting and ending processes.

`worker_processes` chooses how this machine's other ranks start: as copies of the `script` if the `situation` allows
that, as `fresh` interpreters if it does not, or `forked` if the user asks. `cores` divides the CPU among them. `server`
starts a parameter server, and `pool` has the processes in which `verify` runs its fits.
"""
