"""The process of a flow run on `npuflow up`'s worker: `python -m prefect.engine`, but sooner."""

import gc
import os
import runpy

from npuflow.deployments.worker_flows import WORKER_TOKEN


def main() -> None:
    os.environ.pop(WORKER_TOKEN, None)  # /proc still shows it for us, but not for our children
    gc.disable()  # importing Prefect makes no garbage worth a fifth of its time
    import prefect.engine

    import npuflow.flows.deployed_flow  # noqa: F401

    gc.freeze()
    gc.enable()
    runpy.run_path(prefect.engine.__file__, run_name="__main__")


if __name__ == "__main__":
    main()
