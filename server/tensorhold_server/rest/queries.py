"""The query parameters of the public routes. One that is not declared is refused."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator

from tensorhold.model import dtypes
from tensorhold.model.slices import parse_index, parse_sequences, parse_shape
from tensorhold.model.versions import Ref


def _parsed(parse: Callable[[str], object]) -> PlainValidator:
    return PlainValidator(lambda text: None if text is None else parse(text), json_schema_input_type=str)


Dtype = Annotated[str | None, _parsed(dtypes.parse)]


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class UploadQuery(Query):
    step: int | None = Field(None, description="A version with a step stays until it is deleted.")
    format: Literal["dense", "npy", "safetensors", "json", "raw"] | None = Field(
        None, description="The default goes by the content."
    )
    dtype: Dtype = Field(None, description="For raw bytes and JSON, such as float32.")
    shape: Annotated[Any, _parsed(parse_shape)] = Field(None, description="For raw bytes, such as 2,3.")


class VersionQuery(Query):
    version: int | None = Field(None, description="The version's number. The default is the latest.")
    step: int | None = Field(None, description="The last version with this step.")

    def ref(self, name: str) -> Ref:
        return Ref(name, self.version, self.step)


class DownloadQuery(VersionQuery):
    key: str | None = Field(None, description="The tensor or subtree to take.")
    slice: Annotated[Any, _parsed(parse_index)] = Field(None, description="As for NumPy, such as 0:4,::2.")
    sequences: Annotated[Any, _parsed(parse_sequences)] = Field(None, description="Of a LoD tensor, as i:j.")
    dtype: Dtype = Field(None, description="Cast floats to this float dtype.")
    format: Literal["dense", "npy", "safetensors", "raw", "text", "json"] | None = Field(
        None, description="The default is dense for a lone tensor, and safetensors for a tree."
    )
    lossy: bool = Field(False, description="Go without what the format cannot hold, rather than refuse.")


class DeleteQuery(VersionQuery):
    all: bool = Field(False, description="Delete every version of the name.")


class NamesQuery(Query):
    prefix: str = ""
    after: str = Field("", description="The `next` of the page before.")
    limit: int = 1000


class VersionsQuery(Query):
    after: int = Field(0, description="The `next` of the page before.")
    limit: int = 1000
