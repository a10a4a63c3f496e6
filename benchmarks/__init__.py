"""Tensorhold beside its peers and the machine's limits, in one run: `python -m benchmarks --help`.

To add a case, write a `run(bench)` in `cases/` and list it in `cases.CASES`. To add a peer, subclass
`Contender` in `contenders/` and list it in `contenders.CONTENDERS`. Linux only.
"""
