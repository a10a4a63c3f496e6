"""The query parameters of the public routes. One that is not declared is refused."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tensorhold.model.versions import Ref


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class UploadQuery(Query):
    step: int | None = Field(None, description="A version with a step stays until it is deleted.")
    format: Literal["dense"] = "dense"


class VersionQuery(Query):
    version: int | None = Field(None, description="The version's number. The default is the latest.")
    step: int | None = Field(None, description="The last version with this step.")

    def ref(self, name: str) -> Ref:
        return Ref(name, self.version, self.step)


class DownloadQuery(VersionQuery):
    key: str | None = Field(None, description="The tensor to take from a tree.")
    format: Literal["dense"] = "dense"


class DeleteQuery(VersionQuery):
    all: bool = Field(False, description="Delete every version of the name.")


class NamesQuery(Query):
    prefix: str = ""
    after: str = Field("", description="The `next` of the page before.")
    limit: int = 1000


class VersionsQuery(Query):
    after: int = Field(0, description="The `next` of the page before.")
    limit: int = 1000
