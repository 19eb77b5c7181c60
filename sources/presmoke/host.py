"""What a presmoke tree needs of the host: CANN's environment, a cap on make, `opp/vendors`."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from npuflow.files.atomic import write_atomically
from npuflow.processes.commands import without_prefect
from npuflow.records.home import home
from npuflow.sources.environment import suite_environment
from npuflow.sources.presmoke.tree import WRAPPERS
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.suite import Suite

INSTALL_FOLDER = Path("/usr/local/Ascend")

_MAKE = r"""#!/bin/bash
# Written by npuflow: make, with any -j replaced by PRESMOKE_MAKE_JOBS.
while IFS= read -r make && [[ $make -ef $0 ]]; do :; done < <(type -aP make)
[[ $make ]] || { echo "make: command not found" >&2; exit 127; }
cap=-j${PRESMOKE_MAKE_JOBS:-1} args=()
while (($#)); do
    case $1 in
    -j | --jobs) args+=("$cap"); [[ $2 =~ ^[0-9]+$ ]] && shift ;;
    -j[0-9]* | --jobs=*) args+=("$cap") ;;
    *) args+=("$1") ;;
    esac
    shift
done
exec "$make" "${args[@]}"
"""


def cann_script() -> Path | None:
    scripts = (folder / "set_env.sh" for folder in _cann_homes())
    return next(filter(os.path.isfile, scripts), None)  # Path.is_file raises if it is unreadable


def _cann_homes() -> list[Path]:
    """Where CANN may be. presmoke's own choice comes first."""
    presmokes = INSTALL_FOLDER / "ascend-toolkit" / "latest"
    if named := os.environ.get("ASCEND_HOME_DIR"):
        homes = [Path(named).absolute()]
    elif named := os.environ.get("ASCEND_HOME_PATH"):
        homes = [presmokes, Path(named).absolute()]
    else:
        homes = [presmokes, INSTALL_FOLDER / "cann"]
    # Older toolkits keep the script beside `latest`.
    return homes + [folder.parent for folder in homes[::-1] if folder.name == "latest"][:1]


def cann_environment(root: Path) -> dict[str, str]:
    """Ours, as CANN's `set_env.sh` leaves it. Some hosts find `npu-smi` only there."""
    return suite_environment(
        Suite("", root, root, (), env_script=cann_script()), without_prefect(os.environ)
    )


def with_presmoke_variables(root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """What `run_presmoke.sh` exports to every case."""
    modules = filter(None, (str(root / "scripts"), environ.get("PYTHONPATH")))
    werror = environ.get("PRESMOKE_WERROR") or "0"
    return with_make_cap(root, environ) | {
        "PYTHONPATH": os.pathsep.join(modules),
        "PRESMOKE_WERROR": werror,
    }


def with_make_cap(root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The tree's wrappers go first on PATH. Ours stands in for a `make` that is not among them."""
    folders = [root / WRAPPERS]
    if not os.access(root / WRAPPERS / "make", os.X_OK):
        folders.append(_own_wrappers())
    path = os.pathsep.join([*map(str, folders), environ.get("PATH") or os.defpath])
    # A login shell resets PATH, but keeps an exported function. The wrapper must not see that.
    folder = shlex.quote(str(folders[-1]))
    function = (
        f"() {{ ( unset -f make; [[ :$PATH: == *:{folder}:* ]] || PATH={folder}:$PATH; "
        f'exec {folder}/make "$@" ); }}'
    )
    return {**environ, "PATH": path, "BASH_FUNC_make%%": function}


def _own_wrappers() -> Path:
    folder = home() / "wrappers"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "make", _MAKE, executable=True)  # another run may be using it
    except OSError as error:
        raise MachineError(
            f"{folder}: {error.strerror}. The tree has no executable {WRAPPERS}/make, so the cap "
            "on `make -j` goes here. Set NPUFLOW_HOME to a folder where you may write."
        ) from None
    return folder


def emptying_vendors(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The command that empties `opp/vendors`. It follows no link and enters no other mount."""
    opp = Path(environ.get("ASCEND_OPP_PATH") or _opp(environ))
    vendors = opp / "vendors"
    if not (opp.is_absolute() and os.path.isdir(opp)):  # noqa: PTH112 - as above
        raise InputError(
            f"--empty-vendors: {opp} is not the absolute path of CANN's opp folder. "
            "Set ASCEND_HOME_DIR, ASCEND_HOME_PATH or ASCEND_OPP_PATH."
        )
    if os.path.islink(vendors):  # noqa: PTH114 - as above
        raise InputError(
            f"--empty-vendors: {vendors} is a link to {vendors.readlink()}, which may hold more "
            "than CANN's packages. Empty it yourself."
        )
    quoted = shlex.quote(str(vendors))
    # Installers leave their folders read-only.
    unlock = f"find {quoted} -xdev -mindepth 1 -type d ! -writable -exec chmod u+rwx {{}} \\;"
    return (f"[ ! -e {quoted} ] || {{ {unlock}; find {quoted} -xdev -mindepth 1 -delete; }}",)


def _opp(environ: Mapping[str, str]) -> Path:
    """That of the CANN which the cases use."""
    script = cann_script()
    homes = (
        environ.get("ASCEND_HOME_DIR"),
        environ.get("ASCEND_HOME_PATH"),
        script and script.parent,
    )
    folders = [Path(each, "opp").absolute() for each in homes if each] or [_cann_homes()[0] / "opp"]
    return next(filter(os.path.isdir, folders), folders[0])
