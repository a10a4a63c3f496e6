"""MinIO on one drive, with one bucket."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks import needs
from benchmarks.servers.process import HOST, Server, free_port, running

NEED = needs.program("minio", "`micromamba install -c conda-forge minio-server`")
BUCKET = "checkpoints"
REGION = "us-east-1"
USER = "benchmark"
PASSWORD = secrets.token_hex(16)

SETTINGS = {
    "MINIO_ROOT_USER": USER,
    "MINIO_ROOT_PASSWORD": PASSWORD,
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "MINIO_SCANNER_SPEED": "slowest",
    # Replaced objects otherwise fill the disk for five minutes.
    "MINIO_API_DELETE_CLEANUP_INTERVAL": "5s",
}

# With keys at hand and the metadata service off, an S3 client asks nobody else for credentials.
CLIENT_SETTINGS = {
    "AWS_ACCESS_KEY_ID": USER,
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": HOST,
}


@contextmanager
def serve(folder: Path) -> Iterator[Server]:
    """Run MinIO, and meanwhile point this process's S3 clients at it and away from the user's account."""
    port = free_port()
    (folder / "data" / BUCKET).mkdir(parents=True)
    command = [
        "minio",
        "server",
        folder / "data",
        "--address",
        f"{HOST}:{port}",
        "--certs-dir",
        folder / "certs",
    ]
    with running(command, folder, port, "/minio/health/cluster", SETTINGS) as server:
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
        with patch.dict(
            os.environ, inherited | CLIENT_SETTINGS | {"AWS_ENDPOINT_URL": server.url}, clear=True
        ):
            yield server
