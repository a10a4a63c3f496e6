"""Implementations of `Service` that reach a store across a network."""
