"""`watch`: commits as they happen."""

import itertools
from typing import Annotated

from tensorhold.cli import output
from tensorhold.cli.options import Prefix, Url, bare, connect, flag, name_argument, valued


def watch(
    name: Annotated[str, name_argument("A name. The default is all of them.", "[NAME]")] = "",
    prefix: Prefix = False,
    after: Annotated[
        int | None, valued("--after", "N", "Start after this version, or for many names, this cursor.")
    ] = None,
    count: Annotated[int | None, valued("--count", "N", "End after so many commits.", "-n", min=1)] = None,
    timeout: Annotated[
        float | None, valued("--timeout", "SECONDS", "End after so long without a commit.", min=0)
    ] = None,
    json: Annotated[bool, flag("--json", "Print a line of JSON for each.")] = False,
    url: Url = None,
) -> None:
    """Print each new version as it is committed.

    Examples:
        tensorhold watch run7
        tensorhold watch llama/ --prefix --json
        tensorhold watch run7 --count 1 && ./evaluate.sh
    """
    from tensorhold.model.watching import Watch
    from tensorhold.transports.following import follow

    name = bare(name)
    is_prefix = prefix or not name or name.endswith("/")
    asked = Watch(prefix=name, after=after) if is_prefix else Watch(name, after=after)
    with connect(url) as client:
        events = follow(client.service(), asked, timeout)
        if not json and timeout != 0:
            output.note(f"Watching {name + '*' * is_prefix if name else 'all names'}; Ctrl-C stops.")
        for event in itertools.islice(events, count):
            if json:
                output.say_json(event, one_line=True)
            else:
                output.say(
                    f"{output.when(event)}  {output.summary(event)}{' (since deleted)' * event.deleted}"
                )
