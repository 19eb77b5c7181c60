"""The keys of npuflow.yaml. Each description is what an editor shows for the key."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator
from pydantic_core import ErrorDetails

from npuflow.sources.registry import sources
from npuflow.sources.suite_file import field_types as kinds
from npuflow.sources.suite_file.document import Document, Null, Place
from npuflow.sources.suite_file.migration import migrated
from npuflow.suites.case import DEFAULT_RUN_TIMEOUT_S
from npuflow.suites.errors import InputError
from npuflow.suites.messages import did_you_mean
from npuflow.suites.suite import Nightly

_ANCHOR_PREFIX = "x-"
_ERRORS_SHOWN = 5


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class CaseKeys(_Keys):
    """The keys that a case, the defaults and an override all have."""

    env: kinds.Env = Field(default_factory=dict, description="Variables for every stage.")
    cards: kinds.Cards = Field(1, description="What the run takes: 2, a share of 0.25, 0 or all.")
    locks: kinds.Labels = Field((), description="Names that the run holds, across the host.")
    group: kinds.OptionalName = Field(None, description="All runs of a group use one card.")
    timeout: kinds.Limit = Field(DEFAULT_RUN_TIMEOUT_S, description="The run stage's limit.")
    build_timeout: kinds.Limit = Field(None, description="The build stage's limit.")
    verify_timeout: kinds.Limit = Field(None, description="The verify stage's limit.")
    retries: kinds.Retries = Field(None, description="How often to try again after a failure.")
    memory: kinds.Size = Field(None, description="What the build needs, for the memory budget.")
    batch: kinds.Flag = Field(True, description="Whether it may share Prefect tasks with others.")
    skip_exit_codes: kinds.ExitCodes = Field(None, description="Exit codes that skip the case.")
    tags: kinds.Tags = Field((), description="Words by which --tag selects the case.")
    paths: kinds.Names = Field((), description="Globs of the files that affect the case.")
    junit: kinds.Names = Field((), description="Globs of the JUnit files that the case writes.")
    metrics: kinds.Metrics = Field(default_factory=dict, description="Rules for its numbers.")

    _migrate = model_validator(mode="before")(migrated)


class Defaults(CaseKeys):
    """What every case has unless it says otherwise. `env`, `tags`, `locks` and `paths` add up."""

    cwd: kinds.Text = Field(None, description="Where commands start, relative to this file.")
    build: kinds.Names = Field((), description="Shell commands that build, on the CPU.")
    run: kinds.Names = Field((), description="Shell commands that run, on the case's cards.")
    verify: kinds.Names = Field((), description="Shell commands that check, on the CPU.")


class _Expectation(_Keys):
    xfail: kinds.Reason = Field(None, description="Why it is expected to fail. A pass then fails.")
    skip: kinds.Reason = Field(None, description="Why it is not run.")


class OverrideKeys(CaseKeys, _Expectation):
    """Changes some tests of an entry. With both `match` and `tag`, a test must have both."""

    isolate: kinds.Flag = Field(False, description="Give each such pytest test a fresh process.")
    match: kinds.Text = Field(None, description="A glob for the test's own id.")
    tag: kinds.Text = Field(None, description="A tag, a pytest mark or a CTest label.")


class EntryKeys(Defaults, _Expectation):
    """One case, or one for each combination of `matrix`, or for each test of another tool."""

    name: kinds.Name = Field(description="Unique in the suite.")
    needs: kinds.Names = Field((), description="Build once these have passed; otherwise skip.")
    after: kinds.Names = Field((), description="Run once these have ended, whatever the result.")
    matrix: kinds.Matrix = Field(default_factory=dict, description="Variables and their values.")
    exclude: kinds.Exclusions = Field((), description="Combinations that the matrix leaves out.")
    overrides: list[OverrideKeys] = Field([], description="Changes to some of the listed tests.")

    @model_validator(mode="before")
    @classmethod
    def _with_blank_sections(cls, keys: Any) -> Any:
        """A bare `pytest:` means the tool with no settings."""
        blanks: dict[str, Any] = {"overrides": [], **{name: {} for name in SOURCE_KEYS}}
        if not isinstance(keys, dict) or blanks.keys().isdisjoint(keys):
            return keys
        return keys | {key: v for key, v in blanks.items() if isinstance(keys.get(key), Null)}


SOURCE_KEYS = {name: source.entry_model for name, source in sources().items() if source.entry_model}

if TYPE_CHECKING:
    CaseEntry = EntryKeys
else:
    CaseEntry = create_model(
        "Entry",
        __base__=EntryKeys,
        __doc__=EntryKeys.__doc__,
        **{
            name: (model | None, Field(None, description=model.__doc__))
            for name, model in SOURCE_KEYS.items()
        },
    )


class Schedule(_Keys):
    """When the nightly deployment runs."""

    cron: kinds.Cron = Field(Nightly().cron, description="Minute, hour, day, month and weekday.")
    timezone: kinds.Timezone = Field(None, description="An IANA zone; by default the host's.")


class SuiteFile(_Keys):
    """A suite of cases that npuflow builds, runs and verifies."""

    model_config = ConfigDict(title="npuflow.yaml")

    version: kinds.Version = Field(2, description="The version of this format.")
    name: kinds.OptionalName = Field(None, description="By default, the name of the folder.")
    defaults: Defaults | None = None
    cases: list[CaseEntry] = Field(min_length=1, fail_fast=True)
    env_script: kinds.Text = Field(None, description="Sourced once by bash, for every command.")
    prepare: kinds.Names = Field((), description="Shell commands to run once before the cases.")
    device: kinds.Device = Field(None, description="The kind of card that the suite needs.")
    card_variable: kinds.Text = Field(None, description="What selects another vendor's cards.")
    probe: kinds.Text = Field(None, description="A command that passes on any healthy card.")
    fatal_markers: kinds.Markers = Field((), description="Output that fails a step, as regexes.")
    skip_exit_codes: kinds.ExitCodes = Field(None, description="For cases that name none.")
    ignore_paths: kinds.Names = Field((), description="Globs of files that affect no other case.")
    nightly: Schedule | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_anchors_and_blanks(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in keys.items()
            if not key.startswith(_ANCHOR_PREFIX)
            and not (isinstance(value, Null) and key in cls.model_fields)
        }


_SECTIONS: dict[Any, type[BaseModel]] = {
    "cases": CaseEntry,
    "overrides": OverrideKeys,
    **SOURCE_KEYS,
    "defaults": Defaults,
    "nightly": Schedule,
}


def json_schema() -> dict[str, Any]:
    schema = SuiteFile.model_json_schema()
    schema["patternProperties"] = {f"^{_ANCHOR_PREFIX}": {"description": "A place for anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def validate(document: Document) -> SuiteFile:
    if not isinstance(document.root, dict):
        raise document.error((), 'this is not a suite. Write "cases:" and list them below it.')
    try:
        return SuiteFile.model_validate(document.root)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)
    # A misspelt key is the cause of the key that is then missing.
    faults.sort(key=lambda fault: (fault["type"] == "missing", document.line(fault["loc"])))
    raise InputError("\n".join(str(_explain(document, fault)) for fault in faults[:_ERRORS_SHOWN]))


def _explain(document: Document, fault: ErrorDetails) -> InputError:
    place = fault["loc"]
    key, owner = place[-1], _owner(document, place)
    match fault["type"]:
        case "extra_forbidden":
            message = f'{owner} has the unknown key "{key}". {_fix_for_key(place)}'
        case "value_error":
            cause = fault["ctx"]["error"]
            message = f"{owner}: {cause}" if isinstance(key, int) else f"{owner}, {key}: {cause}"
            place += (cause.key,) if isinstance(cause, kinds.ItemError) else ()
        case _ if place == ("cases",):
            message = 'the suite needs a list of cases. Under "cases:", start each with "- name:".'
        case "missing":
            message = f'{owner} has no "{key}". Add one.'
        case _:
            what = owner if isinstance(key, int) else f'"{key}"'
            message = f'{what} must be a mapping. Write it as lines of "key: value".'
    return document.error(place, message)


def _owner(document: Document, place: Place) -> str:
    if len(place) == 1:
        return "the suite"
    if place[0] != "cases":
        return f'"{place[0]}"'
    entry = document.root["cases"][place[1]]
    name = entry.get("name") if isinstance(entry, dict) else None
    return f'case "{name}"' if name and isinstance(name, str) and name.isprintable() else "a case"


def _fix_for_key(place: Place) -> str:
    key = str(place[-1])
    section = next((_SECTIONS[part] for part in place[:-1][::-1] if part in _SECTIONS), SuiteFile)
    if key in SuiteFile.model_fields and key not in CaseEntry.model_fields:
        return "It belongs at the top level."
    if key in CaseEntry.model_fields:
        is_default = key in Defaults.model_fields
        return "It belongs in a case or in defaults." if is_default else "It belongs in a case."
    known = section.model_fields
    return did_you_mean(key, known) or f"The keys are {', '.join(sorted(known))}."
