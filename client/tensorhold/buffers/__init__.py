"""Implementations of `Buffer` and `Sink`: flat bytes over memory of any layout."""
