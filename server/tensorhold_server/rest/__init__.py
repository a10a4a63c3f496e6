"""The HTTP interface: thin adapters on the store."""
