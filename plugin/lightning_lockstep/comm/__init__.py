"""Rendezvous, process groups, the exchange of records, and the transports that sum gradients."""
