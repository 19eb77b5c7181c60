"""The Prefect flows. `run_suite` is public: call it from a flow of your own."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npuflow.flows.suite_flow import SuiteFailed, SuiteResult, run_suite

__all__ = ["SuiteFailed", "SuiteResult", "run_suite"]


def __getattr__(name: str) -> Any:
    """Prefect takes seconds to import, and `npuflow run` uses this package without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from npuflow.flows import suite_flow

    return getattr(suite_flow, name)
