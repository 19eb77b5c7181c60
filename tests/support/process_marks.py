"""Watch from outside which processes live, with no help from npuflow."""

import os
from pathlib import Path

import psutil
from commands import eventually

# Each writes the pid of a child that stays behind to the file `pid`, and waits until it has.
_STAY = "echo $$ > pid; exec sleep 300"
_DEAF = f'trap "" TERM HUP INT; {_STAY}'
_UNTIL_THERE = "until [ -s pid ]; do sleep 0.01; done"
STRAYS = {
    name: f"{start} {_UNTIL_THERE}"
    for name, start in {
        "plain": f"sh -c '{_STAY}' &",
        "ignoring TERM": f"sh -c '{_DEAF}' &",
        "stopped": "sh -c 'echo $$ > pid; kill -STOP $$' &",
        "in a session of its own": f"setsid sh -c '{_STAY}' &",
        "a full daemon": f"(env -i setsid sh -c '{_DEAF}' >/dev/null 2>&1 &);",
    }.items()
}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pid_in(path):
    """Waits until the file holds one."""
    return int(eventually(lambda: path.exists() and path.read_text().strip()))


def planted(folder, source):
    """An environment in which every Python process first runs `source`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(source)
    return os.environ | {"PYTHONPATH": str(folder)}
