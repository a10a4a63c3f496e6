"""The machinery of the tests in docs/faults.md."""
