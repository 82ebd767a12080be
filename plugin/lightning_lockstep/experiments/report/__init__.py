"""Tables, charts and a verdict from the results of a sweep."""
