"""The GPUs of this process, the links between them, and the other processes under torchrun."""
