"""The two things that cannot be known for sure: which axis is the batch's, and whether a Python number is a count."""
