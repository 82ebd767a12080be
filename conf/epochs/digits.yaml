# The default length of a run on this data. A shorter one would be over too soon to time.
max_epochs: 12
