"""Random kills in a cluster."""

from tensorhold_server.settings import Settings
from tests.clusters import Cluster
from tests.faults import kills


def test_random_kills_lose_nothing_tear_nothing_and_leave_nothing(tmp_path, backends, request, figures):
    cluster, count = Cluster(tmp_path, backends, **kills.SETTINGS), request.config.option.soak or 6
    try:
        kills.run(cluster, cluster.servers, Settings(**cluster.store), cluster.blobs.ids, count, figures)
    finally:
        cluster.remove()
