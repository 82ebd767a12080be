"""Joining the ranks' reductions in a record, and running a tail again on the totals."""
