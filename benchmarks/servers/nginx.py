"""nginx as a file store: WebDAV PUT in, sendfile out."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks import needs
from benchmarks.servers.process import HOST, Server, free_port, running

NEED = needs.program("nginx", "`apt-get install nginx-light`, or any build with the dav module")

CONFIG = """
daemon off;
{user}
worker_processes auto;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    sendfile on;
    sendfile_max_chunk 0;
    keepalive_timeout 1h;
    keepalive_requests 1000000;
    client_max_body_size 0;
    client_body_buffer_size 1m;
    # Beside the root, so that a PUT ends in a rename and not a copy.
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {{
        listen {host}:{port};
        root files;
        dav_methods PUT;
        location = /ready {{ return 200; }}
    }}
}}
"""


def root(folder: Path) -> Path:
    return folder / "files"


def serve(folder: Path) -> AbstractContextManager[Server]:
    port = free_port()
    root(folder).mkdir(parents=True)
    # Root's workers would otherwise run as `nobody`, who cannot enter the scratch folder.
    user = "user root;" if os.geteuid() == 0 else ""
    config = folder / "nginx.conf"
    config.write_text(CONFIG.format(user=user, host=HOST, port=port))
    return running(["nginx", "-p", folder, "-c", config, "-e", "stderr"], folder, port, "/ready", {})
