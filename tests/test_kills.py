"""Random kills on one machine."""

import os

from tensorhold_server.settings import Settings
from tests.faults import kills
from tests.servers import Server


def test_random_kills_lose_nothing_tear_nothing_and_leave_nothing(tmp_path, request, figures):
    server, count = Server(tmp_path, **kills.SETTINGS), request.config.option.soak or 9

    def ids_in(folder):
        return set(os.listdir(server.data / folder))

    try:
        kills.run(server, [server], Settings(server.data), ids_in, count, figures)
        assert not ids_in("unfinished")
    finally:
        server.remove()
