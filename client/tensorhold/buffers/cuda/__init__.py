"""Copies to and from NVIDIA GPUs. Nothing here loads CUDA until a GPU is met."""
