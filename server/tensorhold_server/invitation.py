"""How `serve` tells the way into the web page."""

import sys
from urllib.parse import quote

from tensorhold_server.store.parts import log

_LOOPBACK_FOR = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


def invite(url: str, token: str | None, token_in: str) -> None:
    """A log gets only where the token is. A browser sends no server what follows the `#`."""
    for everywhere, here in _LOOPBACK_FOR.items():
        url = url.replace(everywhere, here)
    if sys.stderr.isatty():
        link = f"{url}/#token={quote(token, safe='')}" if token else f"{url}/"
        print(f"\nOpen the web page: {link}\n", file=sys.stderr, flush=True)
    else:
        log.info(
            "open the web page" + " and give it the token" * bool(token), page=f"{url}/", token_in=token_in
        )
