"""The OpenAPI description, and a server under the requests that schemathesis derives from it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from tensorhold import DenseTensor

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Names and keys that exist take the requests past the look-up.
CONFIGURATION = """
[dictionaries]
names.values = ["run", "lone"]
keys.values = ["w", "lod", "half", "plain"]
versions.values = [1, 2]
slices.values = ["0", "::-1", "0:1", "..., 1"]
dtypes.values = ["float16", "uint8"]
places.values = ["cpu", "disk", "auto"]

[parameters]
"path.name" = { dictionary = "names", probability = 0.8 }
"query.key" = { dictionary = "keys", probability = 0.8 }
"query.version" = { dictionary = "versions", probability = 0.8 }
"query.slice" = { dictionary = "slices", probability = 0.8 }
"query.sequences" = { dictionary = "slices", probability = 0.8 }
"query.dtype" = { dictionary = "dtypes", probability = 0.8 }
"query.place" = { dictionary = "places", probability = 0.8 }

# Without a timeout this answer has no end.
[[operations]]
include-path = "/v1/events"
parameters = { timeout = 0 }
generation.mode = "positive"
phases.coverage.enabled = false
"""


def test_the_description_says_which_routes_need_the_token(server):
    _, description = server.ask("/openapi.json")
    assert description["components"]["securitySchemes"] == {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in description["paths"].items():
        if operation := operations.get("get"):
            denied = server.curl(
                path.format(name="x"), "-o", "/dev/null", "-w", "%{http_code}", token="wrong"
            )
            assert (denied.stdout == b"401") == bool(operation["security"]), path
            assert list(operation["responses"]["4XX"]["content"]) == ["application/problem+json"]
    assert '"422"' not in json.dumps(description)


def test_every_answer_is_as_described_and_none_is_a_failure(start_server, tmp_path, is_long):
    server, array = start_server(), np.arange(6.0).reshape(3, 2)
    tree = {"w": array, "lod": DenseTensor(array, [[0, 1, 3]]), "half": np.array(np.nan, "f2"), "plain": 1}
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["-H", f"Authorization: Bearer {server.token}", f"--checks={CHECKS}", "--max-redirects=0"]
    command += ["--warnings=off", "--suppress-health-check=all", "--request-timeout=60", "--no-color"]
    quick = ["--phases=fuzzing", "--max-examples=2", "--seed=1"]
    # The routes that remove come last, so that the others have something to work on.
    long = [["--phases=fuzzing", "-n", "40", f"--{which}-method=DELETE"] for which in ("exclude", "include")]
    for options in long if is_long else [quick]:
        with server.client() as client:
            for step in (1, 2):
                client.save(tree, "run", step=step)
                client.save(array * step, "lone", step=step)
        done = subprocess.run(command + options, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
