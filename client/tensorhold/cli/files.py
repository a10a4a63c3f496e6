"""`push`, `pull` and `convert`: files in and out."""

import os
from enum import StrEnum
from typing import Annotated

import typer

from tensorhold.cli import output
from tensorhold.cli.options import (
    AllowPickle,
    Healthy,
    Json,
    Name,
    Number,
    Quiet,
    Slice,
    Step,
    Url,
    connect,
    flag,
    stored,
    valued,
)
from tensorhold.model.errors import InvalidDataError

_Format = StrEnum("_Format", "safetensors pickle torch npy npz dense raw json text")

In = Annotated[str, typer.Argument(metavar="FILE", help="A file, a model's folder, or - for standard input.")]
Out = Annotated[str, typer.Argument(metavar="OUTPUT", help="The file to write, or - for standard output.")]
Format = Annotated[
    _Format | None, valued("--format", "FORMAT", f"Overrides the suffix: {', '.join(_Format)}.", "-f")
]
Key = Annotated[str | None, valued("--key", "KEY", "Write this tensor or subtree as the whole file.", "-k")]
Only = Annotated[list[str] | None, valued("--only", "GLOB", "Keep only these keys. It can be repeated.")]
Exclude = Annotated[
    list[str] | None, valued("--exclude", "GLOB", "Leave these keys out. It can be repeated.")
]
Cast = Annotated[str | None, valued("--dtype", "DTYPE", "Cast the floats to this float dtype.")]
Lossy = Annotated[bool, flag("--lossy", "Go without what the format cannot hold.")]


def _metric(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, int(value) if value.lstrip("-").isdecimal() else float(value)
    except ValueError:
        pass
    raise InvalidDataError(f"--metric is like loss=2.1, not {text!r}")


def push(
    file: In,
    name: Name,
    step: Annotated[
        int | None, valued("--step", "N", "Its step. Of the versions without one, the last three stay.", "-s")
    ] = None,
    metric: Annotated[
        list[str] | None, valued("--metric", "NAME=NUMBER", "A metric. It can be repeated.", "-m")
    ] = None,
    place: Annotated[str | None, valued("--place", "PLACE", "Also keep it in cpu, cuda:N or auto.")] = None,
    memory_only: Annotated[bool, flag("--memory-only", "Not durable: lost when the server stops.")] = False,
    dtype: Annotated[str | None, valued("--dtype", "DTYPE", "The dtype of raw bytes or JSON.")] = None,
    shape: Annotated[
        str | None, valued("--shape", "2,3", "Take the file as raw bytes of this shape.")
    ] = None,
    allow_pickle: AllowPickle = False,
    quiet: Quiet = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Store a file as the next version of a name.

    The content tells the format: safetensors, Paddle's pickle or dense tensors, torch, .npy, .npz or JSON.

    Examples:
        tensorhold push model.safetensors llama/base
        tensorhold push ckpt.pt run7 --step 1000 --metric loss=2.1
        cat w.bin | tensorhold push - demo/w --dtype float32 --shape 2,3
    """
    from tensorhold.cli import sources
    from tensorhold.transfer.progress import showing

    metrics = dict(map(_metric, metric or ()))
    with connect(url) as client:
        save = client.start_save(name, step=step, metrics=metrics, place=place, durable=not memory_only)
        client.service().rule(save.draft.name)  # so that a wrong server or token shows before a long read
        with sources.opened(file, allow_pickle, dtype, shape) as source, showing(not quiet) as bar:
            version = save.commit(bar.reading(source, "Hashing"), bar)
    if json:
        output.say_json(version)
    elif not quiet:
        output.say(f"Stored {output.summary(version)}")


def _wrote(file: str, format: str, origin: str, quiet: bool) -> None:
    if not quiet and file != "-" and os.path.isfile(file):
        output.note(f"Wrote {file} ({format}, {output.size(os.path.getsize(file))}) from {origin}")


def pull(
    name: Name,
    file: Out,
    version: Number = None,
    step: Step = None,
    healthy: Healthy = False,
    format: Format = None,
    key: Key = None,
    only: Only = None,
    exclude: Exclude = None,
    slice: Slice = None,
    dtype: Cast = None,
    lossy: Lossy = False,
    allow_pickle: AllowPickle = False,
    quiet: Quiet = False,
    url: Url = None,
) -> None:
    """Write a version to a file, in the format of its suffix.

    The file appears whole or not at all. What the format cannot hold is an error, unless you pass --lossy.

    Examples:
        tensorhold pull llama/base model.pdparams
        tensorhold pull run7 model.safetensors --step 1000 --key model --dtype bfloat16
        tensorhold pull run7 - --key model/wte.weight --slice 0:2 --format json
    """
    from tensorhold.cli import sources

    sources.checked_path(file)
    with stored(url, name, version, step, healthy) as source:
        part = sources.part_of(source, key, slice, only, exclude, dtype)
        sources.refuse_dropping_ranks(source, part, key, lossy)
        written = sources.write(part, file, format, lossy, allow_pickle, quiet)
    _wrote(file, written, output.title(source.version), quiet)


def convert(
    file: In,
    out: Out,
    format: Format = None,
    key: Key = None,
    only: Only = None,
    exclude: Exclude = None,
    slice: Slice = None,
    dtype: Cast = None,
    lossy: Lossy = False,
    allow_pickle: AllowPickle = False,
    quiet: Quiet = False,
) -> None:
    """Write a file in another format, with no server.

    Examples:
        tensorhold convert model.pdparams model.safetensors
        tensorhold convert ckpt.pt weights.npz --key model
    """
    from tensorhold.cli import sources

    with sources.opened(file, allow_pickle) as source:
        part = sources.part_of(source, key, slice, only, exclude, dtype)
        written = sources.write(part, out, format, lossy, allow_pickle, quiet)
    _wrote(out, written, "standard input" if file == "-" else file, quiet)
