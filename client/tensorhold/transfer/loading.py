"""The options of a load, applied to any source."""

from typing import Any

from tensorhold.buffers.derived import narrowed
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.source import Source
from tensorhold.model.tree.walk import select
from tensorhold.transfer.into import Settle, load_into
from tensorhold.transfer.progress import showing
from tensorhold.transfer.restore import LoadOptions, restore


def deliver(
    source: Source,
    options: LoadOptions,
    into: Any = None,
    strict: bool = True,
    settle: Settle | None = None,
    progress: bool = False,
) -> Any:
    """Fresh state, or, having filled `into`, why each skipped key was skipped."""
    if into is not None and options.framework is not None:
        raise InvalidDataError("framework= is for fresh tensors; those of into= keep their own")
    if into is not None and options.device is not None:
        raise InvalidDataError("device= is for fresh tensors; those of into= stay where they are")
    tree = select(source.tree, options.selection)
    source = narrowed(source, tree, options.dtype, options.slice, options.sequences)
    with showing(progress) as bar:
        source = bar.reading(source, "Loading", whole=False)
        if into is not None:
            return load_into(source, into, options, strict=strict, settle=settle)
        if settle:
            settle([])
        return restore(source, options)
