# CUDA if there is a GPU for every replica, and otherwise the CPU.
accelerator: auto
