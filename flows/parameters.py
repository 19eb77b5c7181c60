"""The parameters of a deployed flow: `run`'s options side by side, and their form in the UI."""

import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from prefect import Flow, State
from prefect.utilities.callables import ParameterSchema
from pydantic import Field, ValidationError, WithJsonSchema

from npuflow.flows.suite_flow import FLOW_NAME
from npuflow.reports.text import one_line
from npuflow.runner.options import RunOptions
from npuflow.runner.retention import DEFAULT_KEEP
from npuflow.suites.errors import InputError
from npuflow.suites.messages import did_you_mean
from npuflow.suites.options import Role

NOT_DEPLOYED = RunOptions.with_role(Role.LOCAL)

_LISTS = ("filter", "exact_filter", "exclude")
_FIRST = (*_LISTS, "ref", "retries", "max_failures", "timeout", "cards", "jobs", "priority")


class Parameters(RunOptions):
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
        """From the form, where a blank means the default, or from `-p`, which guesses at types."""
        for name in given.keys() - cls.names():
            hint = did_you_mean(name, cls.names())
            raise InputError(f'There is no parameter "{one_line(name)}". {hint}'.strip())
        values = {name: _typed(name, value) for name, value in given.items()}
        try:
            return cls.model_validate({k: v for k, v in values.items() if v not in (None, "")})
        except ValidationError as error:
            faults = (
                f"Parameter {fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}."
                for fault in error.errors()
            )
            raise InputError(" ".join(faults)) from None

    @classmethod
    def names(cls) -> list[str]:
        """In the form's order."""
        return [n for n in dict.fromkeys((*_FIRST, *cls.model_fields)) if n not in NOT_DEPLOYED]

    @property
    def options(self) -> RunOptions:
        return RunOptions(**{name: getattr(self, name) for name in RunOptions.model_fields})

    @classmethod
    def flow_of(cls, body: Callable[..., State[Any]], **settings: Any) -> Flow[..., Any]:
        """A flow that passes these parameters to `body` by name, for it to `read`."""
        form = cls._form()
        # `prefect deploy` makes a form of its own, from the signature and the docstring.
        body.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(
                    name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=field.get("default"),
                    annotation=cls._annotation(name, field),
                )
                for name, field in form.properties.items()
            ]
        )
        settings = {"name": FLOW_NAME, "description": inspect.getdoc(body), **settings}
        described = (f"    {n}: {field['description']}" for n, field in form.properties.items())
        body.__doc__ = "\n".join([f"{settings['description']}\n\nArgs:", *described])
        made = Flow(body, validate_parameters=False, **settings)
        made.parameters = form
        return made

    @classmethod
    def _annotation(cls, name: str, field: dict[str, Any]) -> Any:
        if '"$ref"' in json.dumps(field):  # only the real type brings a nested model's definition
            return cls.model_fields[name].annotation
        return Annotated[Any, WithJsonSchema(field)]

    @classmethod
    def _form(cls) -> ParameterSchema:
        schema = cls.model_json_schema()
        fields = {}
        for position, name in enumerate(cls.names()):
            field = schema["properties"][name]
            # The UI would draw "text or null" as two tabs. A blank says the same.
            field |= field.pop("anyOf", [{}])[0]
            field.pop("format", None)
            if field.get("default", "") is None:
                del field["default"]
            fields[name] = field | {"title": name, "position": position}
        return ParameterSchema(
            properties=fields, required=schema["required"], definitions=schema.get("$defs", {})
        )


def _typed(name: str, value: Any) -> Any:
    if name in _LISTS:
        items = value if isinstance(value, list) else [value]
        return [_text(name, item) for item in items if item not in (None, "")]
    if name == "cards" and isinstance(value, list):
        return ",".join(map(str, value))
    return _text(name, value) if name == "ref" else value


def _text(name: str, value: Any) -> Any:
    if isinstance(value, float):  # the tag 1.10 has become 1.1 by now
        raise InputError(
            f"Parameter {name}: it was read as the number {value}. "
            f"""Quote it, as in -p '{name}="1.10"'."""
        )
    return value.strip() if isinstance(value, str) and name == "ref" else value
