"""A name's durable versions and its rule, from one store to another. Their ids tell what is there already."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tensorhold.model.checksums import digest
from tensorhold.model.errors import ConflictError, CorruptError, MissedEventsError, NotFoundError
from tensorhold.model.limits import MAX_HOLD_SECONDS, STEPLESS_KEPT
from tensorhold.model.service import Service, all_versions
from tensorhold.model.versions import Keep, Ref, Version
from tensorhold.model.watching import Watch
from tensorhold.transfer.cloning import Clone
from tensorhold.transfer.progress import showing

_IDS = 8


class Outcome(NamedTuple):
    version: Version
    """As the origin has it."""
    result: Literal["copied", "present", "damaged", "out of order"]
    copy: Version | None = None
    sent_bytes: int = 0
    detail: str = ""


def _ids(version_id: str) -> Iterator[str]:
    """A store never takes a deleted version's id again, so a second copy goes by one derived from it."""
    for _ in range(_IDS):
        yield version_id
        version_id = digest(version_id.encode()).hex()


def copy_name(
    origin: Service, target: Service, name: str, *, append: bool = False, progress: bool = False
) -> Iterator[Outcome]:
    """Copy, oldest first, what the target lacks. With `append`, even after versions of its own."""
    versions, rule = [it for it in all_versions(origin, name) if it.durable], origin.rule(name)
    theirs: list[Version] = []
    with contextlib.suppress(NotFoundError):
        theirs = [it for it in all_versions(target, name) if it.durable]
    by_id = {it.id: it for it in theirs}
    copies = {it.id: by_id[key] for it in versions for key in _ids(it.id) if key in by_id}
    first = max((at + 1 for at, it in enumerate(versions) if it.id in copies), default=0)
    new = versions[first:]
    is_ours = append or not theirs or theirs[-1] in copies.values() or _once_had(origin, theirs[-1])
    if not is_ours and new:
        raise ConflictError(
            f"the target's latest version of {name!r} is not known to come from the source; "
            "pass --append to add to it, after which retention may remove its own versions"
        )
    safe = _surely_kept([*theirs, *new], rule)
    for copy in copies.values():
        if copy.id not in safe:
            target.hold(Ref(name, copy.version), MAX_HOLD_SECONDS)
    for version in versions[:first]:
        yield Outcome(version, "present" if version.id in copies else "out of order", copies.get(version.id))
    if new and target.rule(name):  # on a part of the history, it could drop what it keeps of the whole
        target.set_rule(name, None)
    for version in new:
        try:
            outcome = _copy(origin, target, version, progress)
        except CorruptError as error:
            outcome = Outcome(version, "damaged", detail=str(error))
        if outcome and outcome.copy and version.id not in safe:
            target.hold(Ref(name, outcome.copy.version), MAX_HOLD_SECONDS)
        if outcome:
            yield outcome
    if versions and is_ours and target.rule(name) != rule:
        target.set_rule(name, rule)


def _once_had(origin: Service, copy: Version) -> bool:
    """Whether it is the copy of a version that the origin has deleted since."""
    for after in {copy.version - 1, 0}:
        with contextlib.suppress(MissedEventsError):
            watch = Watch(copy.name, after=after)
            while (page := origin.events(watch, False)).events:
                if any(copy.id in _ids(event.id) for event in page.events):
                    return True
                watch.after = page.next
    return False


def _surely_kept(history: list[Version], rule: Keep | None) -> set[str]:
    """The ids that retention leaves alone whatever the scan finds. The origin may have held the others."""
    stepless = [it for it in history if it.step is None]
    steps = list(dict.fromkeys(it.step for it in reversed(history) if it.step is not None))
    last = set(steps[: rule.last or 0] if rule else steps)
    every = rule.every if rule else None
    stepped = [
        it for it in history if it.step in last or (every and it.step is not None and not it.step % every)
    ]
    return {it.id for it in stepless[-STEPLESS_KEPT:] + stepped}


def _copy(origin: Service, target: Service, version: Version, progress: bool) -> Outcome | None:
    """None if the origin has deleted it meanwhile."""
    try:
        opened = origin.open(Ref(version.name, version.version), True)
    except NotFoundError:
        return None
    with contextlib.ExitStack() as stack:
        if opened.lease:
            stack.callback(origin.close, opened.lease)
        clone, bar = Clone(origin, opened), stack.enter_context(showing(progress))
        for version_id in _ids(version.id):
            copy = clone.commit(bar.sending(target, version.nbytes, f"Version {version.version}"), version_id)
            with contextlib.suppress(NotFoundError):  # it took the commit for a repeat of a deleted one
                target.open(Ref(copy.name, copy.version), False)
                return Outcome(version, "copied", copy, clone.sent_bytes)
    raise ConflictError(f"the target has deleted {_IDS} copies of {version.label}; try again in an hour")
