"""A tensor's elements and nothing else: row-major and little-endian."""

from tensorhold.formats.exports import Export, exportable, lone_tensor
from tensorhold.formats.inputs import Input, InputSource
from tensorhold.model.source import Source
from tensorhold.model.tensors import TensorSpec


def read(data: Input, spec: TensorSpec) -> Source:
    return InputSource(data, 0, [spec], [data.elements(spec)])


def export(source: Source, lossy: bool = False) -> Export:
    source, keyed = exportable(source, "raw", lambda spec: True, lossy)
    return Export(source, [lone_tensor(keyed, source, "raw", lossy)])
