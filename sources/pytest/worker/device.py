"""Wait for the kernels that a test has launched, so that their errors are that test's."""

import os
import sys

_RUNTIMES = ("torch.cuda", "torch_npu.npu")


def synchronize() -> None:
    """Raises the device's error. It never imports a framework, and never starts a device."""
    for name in _RUNTIMES:
        package, _, attribute = name.partition(".")
        runtime = getattr(sys.modules.get(package), attribute, None)
        # A suite that runs without the framework may have put a bare stand-in there.
        if runtime is None or not getattr(runtime, "is_initialized", bool)():
            continue
        runtime.synchronize()
        if "," in os.environ.get("NPUFLOW_CARD", ""):
            for device in range(runtime.device_count()):
                if runtime.memory_reserved(device):
                    runtime.synchronize(device)
