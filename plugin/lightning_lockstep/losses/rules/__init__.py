"""Which tag the result of a call gets. `choice` picks the rule by the tags that go in."""
