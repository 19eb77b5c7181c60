"""A fake `npu-smi`, `nvidia-smi` and `rocm-smi`.

    smi = FakeSmi(tmp_path / "smi", cards=8)      # or cards=[4, 5], or device="cuda", or "rocm"
    npuflow("run", suite, env=smi.environ())
    smi.set_health(3, "Alarm")                    # takes effect at once, in a run too
    smi.fill(0, 15_000)                           # a stranger takes this many of its 16,000 MiB
    smi.hang()

A case can make its own card sick with `echo Alarm > {smi.folder}/health/$NPUFLOW_CARD`. It takes
memory with `echo "$NPUFLOW_CARD 500" > {smi.folder}/processes/$$`. Every card is 15% busy. The
tools are shell scripts, so that a call costs a few milliseconds.
"""

import json
import os
import shlex
from pathlib import Path

_START = """#!/bin/sh
PATH=/usr/bin:/bin
cd {folder}
echo "$*" >> calls
hang() {{ echo $$ >> hung; exec sleep 300; }}
read_health() {{
    health=$(cat "health/$1" 2>/dev/null)
    [ "$health" = hang ] && hang
    : "${{health:=OK}}"
}}
memory() {{
    [ -e hang_on_memory ] && hang
    for file in used/*; do read -r used < "$file"; "$1" "${{file#used/}}" "$used"; done
}}
processes() {{
    for file in processes/*; do
        [ -e "$file" ] && read -r card used < "$file" && "$1" "$card" "${{file#*/}}" "$used"
    done
}}
[ -e hang ] && hang
"""

_NPU_SMI = """
case "$*" in
"info -m") cat listing; exit "$(cat rc)" ;;
info)
    row() { printf '| %s 910B4 | OK | 90 40 0 / 0 |\\n| 0 | NA | 15 0 / 0 %s/ 16000 |\\n' "$@"; }
    process() { printf '| %s 0 | %s | python | %s |\\n' "$@"; }
    memory row; processes process ;;
"info -t health -i "*)
    if [ "$6" = -c ] && [ -e refuses_chip ]; then echo "Invalid option -c"; exit 215; fi
    read_health "$5"
    [ "$health" = OK ] && code=NA || code=80E01801
    printf '\\t%-30s : %s\\n' "Health Status" "$health" "Error Code" $code "Error Information" NA ;;
*) echo "This command is not supported."; exit 2 ;;
esac
"""

_NVIDIA_SMI = """
case "$*" in
"--query-gpu=index,uuid,compute_mode,name --format=csv,noheader") cat listing; exit "$(cat rc)" ;;
"--query-gpu=index,memory.total,memory.free,utilization.gpu --format=csv,noheader")
    row() { echo "$1, 16000 MiB, $((16000 - $2)) MiB, 15 %"; }
    memory row ;;
"--query-compute-apps=gpu_uuid,pid,used_gpu_memory --format=csv,noheader")
    process() { echo "$(grep "^$1," listing | cut -d' ' -f2) $2, $3 MiB"; }
    processes process ;;
-L) cat instances ;;
"-q -i "*)
    [ -e details ] && exec cat details
    read_health "$(grep -F "$3," listing | cut -d, -f1)"
    case "$health" in
    OK|Warning) printf 'GPU 00000000:17:00.0\\n    GPU Recovery Action : None\\n' ;;
    Reset) printf 'GPU 00000000:17:00.0\\n    GPU Recovery Action : Reset\\n' ;;
    Remapping) printf '    Remapped Rows\\n        Pending : Yes\\n' ;;
    UNKNOWN) echo "Failed to initialize NVML: Unknown Error"; exit 255 ;;
    *) echo "Unable to determine the device handle for GPU 0000:17:00.0: GPU is lost."; exit 15 ;;
    esac ;;
*) echo "Invalid combination of input arguments."; exit 2 ;;
esac
"""

_ROCM_SMI = """
cat listing; exit "$(cat rc)"
"""


def uuid(card):
    return f"GPU-{int(card):02x}5c1e7a-0b1d-4c5e-9f00-3a7d2e6b8c41"


def _amd_card(card, name):
    return {
        "Unique ID": f"0xabc{card}",
        "PCI Bus": f"0000:{card:02X}:00.0",
        "Card Series": name or "Instinct MI210",
        "GPU use (%)": "15",
        "VRAM Total Memory (B)": "4000",
        "VRAM Total Used Memory (B)": "1000",
    }


class FakeSmi:
    """`cards` is a count, or physical ids; logical ids count from 0, as in a container."""

    def __init__(self, folder, cards=8, device="ascend", name=None):
        self.folder = Path(folder)
        for part in ("bin", "dev", "health", "used", "processes"):
            (self.folder / part).mkdir(parents=True)
        ids = range(cards) if isinstance(cards, int) else cards
        if device == "ascend":
            tool, script = "npu-smi", _NPU_SMI
            rows = [("NPU ID", "Chip ID", "Chip Logic ID", "Chip Name")]
            for logical, card in enumerate(ids):
                rows += [(card, 0, logical, name or "Ascend 910B4"), (card, 1, "-", "Mcu")]
            lines = ["\t" + "".join(f"{cell:<31}" for cell in row) for row in rows]
            self.set_nodes(ids)
        elif device == "cuda":
            tool, script = "nvidia-smi", _NVIDIA_SMI
            lines = [
                f"{card}, {uuid(card)}, Default, {name or 'NVIDIA A100-SXM4-80GB'}" for card in ids
            ]
        else:
            tool, script = "rocm-smi", _ROCM_SMI
            lines = [json.dumps({f"card{card}": _amd_card(card, name) for card in ids})]
        for card in ids:
            self.fill(card, 0)
        self.set_listing("".join(f"{line}\n" for line in lines))
        self.tool = self.folder / "bin" / tool
        self.tool.write_text(_START.format(folder=shlex.quote(str(self.folder))) + script)
        self.tool.chmod(0o755)

    def environ(self, **more):
        """This process's environment, on a machine with these cards and none hidden."""
        kept = {name: value for name, value in os.environ.items() if "VISIBLE_DEV" not in name}
        return kept | {
            "PATH": f"{self.tool.parent}{os.pathsep}{os.environ['PATH']}",
            "NPU_CARD_DEV_GLOB": f"{self.folder}/dev/davinci[0-9]*",
            "NPUFLOW_SMI_TIMEOUT_S": "120",  # a test of a hang sets its own
            **more,
        }

    def set_health(self, card, health):
        """OK, Warning, Alarm, UNKNOWN, or "hang" for a query that never answers."""
        (self.folder / "health" / str(card)).write_text(health)

    def fill(self, card, mib):
        (self.folder / "draft").write_text(f"{mib}\n")
        (self.folder / "draft").replace(self.folder / "used" / str(card))

    def set_listing(self, text, rc=0):
        (self.folder / "listing").write_text(text)
        (self.folder / "rc").write_text(str(rc))

    def set_nodes(self, ids):
        for node in (self.folder / "dev").iterdir():
            node.unlink()
        for name in (*ids, "_manager"):
            (self.folder / "dev" / f"davinci{name}").touch()

    def refuse_chip_option(self):
        (self.folder / "refuses_chip").touch()

    def hang(self):
        """Every later call hangs, and adds its pid to the file `hung`."""
        (self.folder / "hang").touch()

    @property
    def calls(self):
        path = self.folder / "calls"
        return path.read_text().splitlines() if path.exists() else []
