"""The calls for tokens. They need admin rights."""

from datetime import timedelta

from tensorhold.client.base import SCHEME, BaseClient, bare_name
from tensorhold.model.access import SECRET_START, NewToken, Rights, Token, digest_of, id_of, new_secret


class AccessCalls(BaseClient):
    def create_token(
        self, rights: Rights, prefix: str, *, expires: str | float | timedelta | None = None, note: str = ""
    ) -> NewToken:
        """Make a token. Its `.secret` cannot be shown again.

        Args:
            rights: "monitor", "read", "write" or "admin". Each includes those before it.
            prefix: It covers this name and those below it, or with "" every name.
            expires: How long it lasts, in seconds or as "30d". By default as long as this client's own.
        """
        secret, ask = new_secret(rights, prefix if prefix == SCHEME else bare_name(prefix), expires, note)
        return NewToken.of(self._service().create_token(ask), secret)

    def tokens(self) -> list[Token]:
        """The tokens within this client's prefix, oldest first."""
        return self._service().tokens()

    def revoke_token(self, token: Token | str) -> list[Token]:
        """Revoke a token, given by its id or its secret, and those that it has made. Returns them all."""
        text = token.id if isinstance(token, Token) else str(token).strip()
        return self._service().revoke_token(id_of(digest_of(text)) if text.startswith(SECRET_START) else text)
