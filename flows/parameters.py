"""The parameters of a deployed flow: `run`'s options side by side, and their form in the UI."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar
from uuid import UUID

import httpx
from prefect import Flow, State, flow
from prefect.exceptions import TerminationSignal
from prefect.runtime import deployment, flow_run
from pydantic import Field, ValidationError, WithJsonSchema
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from npuflow.flows.journal_follower import final_state
from npuflow.flows.last_word import name_results, name_results_later
from npuflow.flows.run_names import FLOW_NAME
from npuflow.flows.runner_process import current_page, refused, suite_name
from npuflow.records.home import home
from npuflow.records.layout import file_name
from npuflow.runner.options import RunOptions
from npuflow.runner.results.retention import DEFAULT_KEEP, kept_results
from npuflow.server.api import current_api
from npuflow.server.dead_runs import process_label
from npuflow.server.private_api import outlive_deployment_lease
from npuflow.suites.errors import InputError, NpuflowError
from npuflow.suites.messages import did_you_mean
from npuflow.suites.options import SELECTION, Options, Role
from npuflow.suites.text import one_line

NOT_DEPLOYED = RunOptions.with_role(Role.LOCAL)

_FIRST = (
    *("filter", "exact_filter", "exclude", "ref", "retries", "max_failures", "timeout"),
    *("cards", "jobs", "priority"),
)

_O = TypeVar("_O", bound=Options)


def read_options(model: type[_O], given: Mapping[str, Any], names: Sequence[str]) -> _O:
    """From the form, where a blank means the default, or from `-p`, which guesses at types."""
    for name in given.keys() - names:
        hint = did_you_mean(name, names)
        raise InputError(f'There is no parameter "{one_line(name)}". {hint}'.strip())
    values = {name: _typed(name, model.model_fields[name], value) for name, value in given.items()}
    try:
        return model.model_validate({k: v for k, v in values.items() if v not in (None, "")})
    except ValidationError as error:
        faults = (
            f"Parameter{''.join(f' {name}' for name in fault['loc'][:1])}: "
            f"{fault['msg'].removeprefix('Value error, ')}."
            for fault in error.errors()
        )
        raise InputError(" ".join(faults)) from None


class Parameters(RunOptions):
    announced: ClassVar[bool] = True
    """Whether the run emits events. A part of a larger run does not."""

    suite: Path = Field(description="The suite file, its folder or a presmoke tree, on the worker.")
    ref: str | None = Field(
        default=None,
        description="A git branch, tag or commit to fetch and test, such as origin/main. "
        "With none, the suite's folder is tested as it stands.",
    )
    results: Path | None = Field(
        default=None,
        description="Where each run gets a folder. By default results/ in NPUFLOW_HOME.",
    )
    keep: int = Field(
        default=DEFAULT_KEEP, ge=1, description="How many of this deployment's results are kept."
    )

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        return read_options(cls, given, cls.names())

    @classmethod
    def names(cls) -> list[str]:
        """In the form's order."""
        return [n for n in dict.fromkeys((*_FIRST, *cls.model_fields)) if n not in NOT_DEPLOYED]

    @property
    def options(self) -> RunOptions:
        return RunOptions(**{name: getattr(self, name) for name in RunOptions.model_fields})

    def results_folder(self) -> AbstractContextManager[Path]:
        """A dated one for this run, among those of its deployment."""
        root = (self.results or home() / "results").expanduser()
        return kept_results(root / file_name(deployment.name or "runs"), self.keep)

    @classmethod
    def form(cls) -> dict[str, Any]:
        """The annotation of each parameter, from which Prefect makes the form's field."""
        fields = cls.model_json_schema()["properties"]
        annotations = {}
        for name in cls.names():
            kind, field = cls.model_fields[name].annotation, fields[name]
            if '"$ref"' not in json.dumps(field):  # only the real type brings a nested model
                # The UI would draw "text or null" as two tabs. A blank says the same.
                field |= field.pop("anyOf", [{}])[0]
                field.pop("format", None)
                kind = Annotated[Any, WithJsonSchema(field)]
            annotations[name] = Annotated[kind, Field(description=field["description"])]
        return annotations


_P = TypeVar("_P", bound=Parameters)
_Flow = Callable[..., State[Any]]


def deployed_flow(model: type[_P]) -> Callable[[Callable[[_P], State[Any]]], Flow[..., Any]]:
    """Turn a function of one model into a flow with a keyword for each of the model's fields.

    A worker passes a flow only the parameters that its signature names, and refuses `**options`.
    So the function is compiled from the model, as `dataclasses` compiles an `__init__`, and each
    option keeps its one definition. An error of ours becomes the flow's final state.
    """

    def decorate(body: Callable[[_P], State[Any]]) -> Flow[..., Any]:
        def call(given: dict[str, Any]) -> State[Any]:
            outlive_deployment_lease()
            suite = Path(str(given["suite"]))
            with suppress(httpx.HTTPError), current_api() as api:
                api.patch(f"/flow_runs/{flow_run.id}/labels", json=process_label())
                current_page(api).name(suite_name(suite))
            try:
                return body(model.read(given))
            except NpuflowError as error:
                return final_state(refused(suite, error, model.announced))
            except TerminationSignal:
                name_results_later(UUID(flow_run.id))
                raise

        source = f"def {body.__name__}(*, {', '.join(model.names())}): return call(locals())"
        scope: dict[str, Any] = {"call": call, "__name__": body.__module__}
        exec(compile(source, body.__code__.co_filename, "exec"), scope)
        function: _Flow = scope[body.__name__]
        function.__doc__, function.__annotations__ = body.__doc__, model.form()
        function.__kwdefaults__ = {
            name: None if field.is_required() else to_jsonable_python(field.default)
            for name, field in model.model_fields.items()
        }
        return flow(name=FLOW_NAME, validate_parameters=False, on_crashed=[name_results])(function)

    return decorate


def _typed(name: str, field: FieldInfo, value: Any) -> Any:
    if name == "cards" and isinstance(value, list):
        return ",".join(map(str, value))
    if field.annotation == list[str]:
        items = value if isinstance(value, list) else [value]
        # What is pasted into the form often ends with a line break, or has a name on each line.
        lines = (_text(name, item).splitlines() for item in items if item is not None)
        return [line.strip() for line in chain.from_iterable(lines) if line.strip()]
    if isinstance(value, float) and (name == "ref" or SELECTION in field.metadata):
        return _text(name, value)
    return value.strip() if isinstance(value, str) else value


def _text(name: str, value: Any) -> str:
    if isinstance(value, float):  # the tag 1.10 has become 1.1 by now
        raise InputError(
            f"Parameter {name}: it was read as the number {value}. "
            f"""Quote it, as in -p '{name}="1.10"'."""
        )
    if not isinstance(value, str | int | Path) or isinstance(value, bool):
        raise InputError(f"Parameter {name}: {one_line(repr(value), 60)} is not text. Quote it.")
    return str(value)
