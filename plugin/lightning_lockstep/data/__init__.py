"""Which rank gets which samples, and where an epoch resumes."""
