"""The server's certificate, for both ports."""

import ssl
from pathlib import Path
from typing import NamedTuple

from tensorhold.model.errors import InvalidDataError
from tensorhold.transports.endpoints import pem_in


class Tls(NamedTuple):
    context: ssl.SSLContext
    key: bytes
    chain: bytes


def load(certificate: Path, key: Path) -> Tls:
    def refuse_password() -> bytes:
        raise InvalidDataError(
            f"the key {key} has a password; remove it with `openssl pkey -in KEY -out NEW`"
        )

    try:
        tls = Tls(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), pem_in(key), pem_in(certificate))
        tls.context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        why = "do not belong together" if error.reason else "are not a certificate and its key in PEM form"
        raise InvalidDataError(f"{certificate} and {key} {why}") from None
    except OSError as error:
        raise InvalidDataError(f"cannot read {error.filename}: {error.strerror}") from None
    return tls
