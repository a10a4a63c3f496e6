"""Exit with 0 if the server in this container takes saves, and else say why it does not."""

import http.client
import os
import ssl
import sys

host = os.environ["TENSORHOLD_HOST"]
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
port = int(os.environ.get("TENSORHOLD_HTTP_PORT") or 7470)

link = http.client.HTTPConnection(host, port, timeout=5)
if os.environ.get("TENSORHOLD_TLS_CERT"):
    # The certificate is for the name that clients use, and this request carries no secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    link = http.client.HTTPSConnection(host, port, timeout=5, context=context)

try:
    link.request("GET", "/readyz")
    answer = link.getresponse()
    sys.exit(0 if answer.status == 200 else answer.read().decode())
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"the server does not answer on {host} port {port}: {error}")
