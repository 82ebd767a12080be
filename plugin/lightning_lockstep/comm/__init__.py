"""The exchange of records, and the transports that sum gradients."""
