"""Connections and transactions, whichever database holds the catalog."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection

from tensorhold.model.errors import ConflictError, DeadlineError

WAIT_SECONDS = 30


class Catalog(ABC):
    @abstractmethod
    def reading(self, *, at_one_moment: bool = False) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def writing(self, *, alone: bool = True) -> AbstractContextManager[Connection]:
        """A transaction that is durable when it ends, and runs alone among those of all servers.

        One that changes only rows of its own need not be `alone`, and may then run beside others like it.
        """

    @abstractmethod
    def close(self) -> None: ...


def busy() -> DeadlineError:
    return DeadlineError(f"the catalog was busy for {WAIT_SECONDS} s")


def migrate(db: Connection) -> None:
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", f"{__package__}:migrations")
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise ConflictError(f"the catalog was written by a newer Tensorhold: {error}") from None
