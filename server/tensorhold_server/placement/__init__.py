"""Packs in the memory of the CPU and of GPUs. Which versions belong there is the store's concern."""
