"""The stored form of a tree of containers, plain values and tensors."""
