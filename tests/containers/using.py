"""What a user does with any set-up."""

import contextlib
import http.client
import os
import ssl

import tensorhold
from tests.checks import assert_same, dense_bytes, noise


def client(container, token, scheme="http"):
    port = 7471 if scheme.startswith("grpc") else 7470
    return tensorhold.Client(f"{scheme}://{container.address}:{port}", token=token)


def link(container, scheme="http"):
    if scheme == "http":
        return contextlib.closing(http.client.HTTPConnection(container.address, 7470, timeout=60))
    context = ssl.create_default_context(cafile=os.environ["TENSORHOLD_CA"])
    return contextlib.closing(
        http.client.HTTPSConnection(container.address, 7470, timeout=60, context=context)
    )


def save_load_and_watch(container, token, schemes, mebibytes):
    """Saves over both ports, and returns what was saved last to "both"."""
    with link(container, schemes[0]) as watcher:
        watcher.request("GET", "/v1/events?name=both", headers={"Authorization": f"Bearer {token}"})
        events = watcher.getresponse()
        for seed, (one, other) in enumerate([schemes, schemes[::-1]]):
            state = {"w": noise(mebibytes, seed)}
            with client(container, token, one) as writer, client(container, token, other) as reader:
                writer.save(state, "both")
                assert_same(reader.load("both"), state)
            assert b"event: commit\n" in events
    return state


@contextlib.contextmanager
def upload_under_way(container, token, name):
    """Half of a tensor is sent before the block, and half after it. The upload must succeed."""
    body = dense_bytes(tensor := noise(32))
    with link(container) as uploader:
        uploader.putrequest("PUT", f"/v1/data/{name}")
        uploader.putheader("Authorization", f"Bearer {token}")
        uploader.putheader("Content-Length", len(body))
        uploader.endheaders(body[: len(body) // 2])  # more than sockets hold, so the server is reading
        yield tensor
        uploader.send(body[len(body) // 2 :])
        assert uploader.getresponse().status == 201
