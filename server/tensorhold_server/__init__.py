"""The Tensorhold server: a store, and the interfaces to it."""
