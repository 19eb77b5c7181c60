"""Prefect's settings, read from the places that Prefect reads, without the time that it takes to
import. They go by the names of their environment variables, such as PREFECT_API_URL.
"""

import ipaddress
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from npuflow.suites.messages import Notify

API_URL = "PREFECT_API_URL"
PASSWORD = "PREFECT_API_AUTH_STRING"
NO_PROFILE = {"PREFECT_PROFILES_PATH": os.devnull, "PREFECT_PROFILE": "ephemeral"}
"""With these, Prefect does not open the user's profiles. Its import fails on a broken file."""

_CALLERS_NO_PROXY = "NPUFLOW_CALLERS_NO_PROXY"


def read_settings(notify: Notify) -> dict[str, str]:
    """The environment wins, then .env, prefect.toml, pyproject.toml and the active profile.

    A project's files are often none of Prefect's business, so a broken one is left out. The
    result holds the profile's settings, and tells Prefect not to read them again.
    """
    settings = _ours(os.environ)
    for name in (".env", "prefect.toml", "pyproject.toml"):
        found = _from_file(Path(name), notify)
        if found.get(API_URL) and API_URL not in settings:
            notify(f"Using the Prefect server that {Path(name).absolute()} names.")
        settings = found | settings
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect")
    path = Path(os.path.expanduser(settings.get("PREFECT_PROFILES_PATH") or home / "profiles.toml"))  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110 - Path's raises where a folder is unreadable
        return settings
    return _from_file(path, notify, is_profiles=True) | settings | NO_PROFILE


def _from_file(path: Path, notify: Notify, is_profiles: bool = False) -> dict[str, str]:
    try:
        data = path.read_bytes() if path.is_file() or path.is_fifo() else b""
    except OSError:
        return {}
    letters = data.replace(b"\0", b"").lower()  # so that the word is found in UTF-16 too
    if not data or not (is_profiles or path.name == "prefect.toml" or b"prefect" in letters):
        return {}
    import tomllib

    try:
        text = data.decode("utf-8-sig")
        if path.name == ".env":
            import io

            from dotenv import dotenv_values

            return _ours(dotenv_values(stream=io.StringIO(text)))
        table = tomllib.loads(text)
        if is_profiles:
            active = os.environ.get("PREFECT_PROFILE") or table.get("active")
            profiles = table.get("profiles", {})
            if active not in (*profiles, None, NO_PROFILE["PREFECT_PROFILE"]):
                notify(f'{path.absolute()} has no profile "{active}", so none is used.')
            return _ours(dict(_flattened(profiles.get(active, {}), "")))
        if path.name == "pyproject.toml":
            table = table.get("tool", {}).get("prefect", {})
        return dict(_flattened(table, "PREFECT_"))
    except (ValueError, AttributeError, TypeError) as error:
        notify(f"{path.absolute()} cannot be read, so its Prefect settings are not used: {error}")
        return {}


def _ours(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {
        name.upper(): value
        for name, value in variables.items()
        if name.upper().startswith("PREFECT_") and value is not None
    }


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        name = f"{prefix}{key.upper()}"
        if isinstance(value, dict) and not name.endswith("_CUSTOM_HEADERS"):
            yield from _flattened(value, f"{name}_")
        elif isinstance(value, list):
            yield name, ",".join(map(str, value))
        else:
            yield name, value if isinstance(value, str) else json.dumps(value, default=str)


def is_local(url: str) -> bool:
    """Whether the URL means this host, which a proxy would take to mean its own."""
    try:
        host = urlsplit(url).hostname or ""
        if host == "localhost" or host.endswith(".localhost"):
            return True
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def bypassing_proxy(environ: Mapping[str, str], url: str) -> dict[str, str]:
    """The environment in which Prefect's own clients reach the server at `url` directly."""
    theirs = environ.get("no_proxy", environ.get("NO_PROXY", ""))
    if theirs.strip() == "*":
        return dict(environ)
    hosts = ",".join(filter(None, (theirs, urlsplit(url).hostname)))
    return {_CALLERS_NO_PROXY: json.dumps(environ.get("no_proxy")), **environ, "no_proxy": hosts}


def callers_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """Undo `bypassing_proxy`, for the user's own commands."""
    restored = dict(environ)
    if saved := restored.pop(_CALLERS_NO_PROXY, None):
        restored.pop("no_proxy", None)
        if (theirs := json.loads(saved)) is not None:
            restored["no_proxy"] = theirs
    return restored
