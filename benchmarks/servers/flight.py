"""An Arrow Flight server that keeps each stream in memory: `python -m benchmarks.servers.flight PORT`."""

import sys

from pyarrow import flight


class Keeper(flight.FlightServerBase):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.tables = {}

    def do_put(self, context, descriptor, reader, writer):
        self.tables[descriptor.command] = reader.read_all()

    def do_get(self, context, ticket):
        return flight.RecordBatchStream(self.tables[ticket.ticket])


if __name__ == "__main__":
    Keeper(f"grpc://127.0.0.1:{sys.argv[1]}").serve()
