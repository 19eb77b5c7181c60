"""The source for a pytest suite."""

from pydantic import BaseModel, ConfigDict, Field

from npuflow.sources.source import Source
from npuflow.sources.suite_file import field_types as kinds


class PytestEntry(BaseModel):
    """Makes a case of each test of a pytest suite."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    args: kinds.Names = Field((), description="pytest's own arguments.")
    python: kinds.Text = Field(None, description="The Python that runs the tests.")


class PytestSource(Source):
    entry_model = PytestEntry


SOURCE = PytestSource()
