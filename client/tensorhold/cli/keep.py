"""`keep`: a name's rule."""

import re
from typing import Annotated

from tensorhold.cli import output
from tensorhold.cli.options import Json, Name, Url, bare, connect, flag, valued
from tensorhold.model.errors import InvalidDataError


def _best(text: str) -> tuple[str, str, int]:
    if not (found := re.fullmatch(r"(.+):(min|max)(?::([0-9]{1,18}))?", text)):
        raise InvalidDataError(f"--best is like loss:min, or accuracy:max:2 for the two best, not {text!r}")
    return found[1], found[2], int(found[3] or 1)


def keep(
    name: Name,
    last: Annotated[int | None, valued("--last", "N", "Keep the last N steps.")] = None,
    every: Annotated[int | None, valued("--every", "N", "Keep the steps that are multiples of N.")] = None,
    best: Annotated[
        str | None, valued("--best", "METRIC:min|max[:N]", "Keep the N best by a metric; by default one.")
    ] = None,
    clear: Annotated[bool, flag("--clear", "Remove the rule, so that every step stays.")] = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Show or set which of a name's steps stay.

    A new rule replaces the old one, and the server then deletes the steps that no part of it wants.

    Examples:
        tensorhold keep run7
        tensorhold keep run7 --last 3 --every 1000 --best loss:min:2
    """
    from tensorhold.model.versions import Keep

    is_given = (last, every, best) != (None, None, None)
    if clear and is_given:
        raise InvalidDataError("give either --clear or a rule, not both")
    name = bare(name)
    with connect(url) as client:
        new = Keep(last, every, None if best is None else _best(best)) if is_given else None
        rule = client.keep(name, new) if clear or is_given else client.keep(name)
        if not (rule or clear):
            client.service().versions(name, 0, 1)  # a misspelled name has no rule either
        elif is_given and name not in client.service().names(name, "", 1).names:
            output.note(f"Nothing is stored under {name} yet; the rule waits for its first version.")
    if json:
        output.say_json(rule)
    else:
        output.say(f"{name} keeps {output.rule(rule)}" if rule else f"{name} has no rule: every step stays")
