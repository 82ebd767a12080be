"""One batch from plan to update. Every exchange in a step is made here, and nothing here imports Lightning."""
