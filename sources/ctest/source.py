"""The source for a CTest tree."""

from pydantic import BaseModel, ConfigDict, Field

from npuflow.sources.source import Source
from npuflow.sources.suite_file import field_types as kinds


class CTestEntry(BaseModel):
    """Makes a case of each test of a CTest tree."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    dir: kinds.Name = Field(description="The configured build folder.")
    args: kinds.Names = Field((), description="CTest's own arguments.")


class CTestSource(Source):
    entry_model = CTestEntry


SOURCE = CTestSource()
