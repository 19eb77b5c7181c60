"""Show npuflow's workers to a controller's plugins, through the hooks that xdist has for that."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from .link import Message
from .packing import packed, unpacked


class WorkerNode:
    """Has what plugins use of xdist's `WorkerController`."""

    def __init__(self, config: pytest.Config, identity: Message) -> None:
        name = identity["workerid"]
        self.config = config
        self.workerinput = {**identity, "mainargv": sys.argv}
        host = {"executable": sys.executable, "version_info": sys.version_info, "cwd": os.getcwd()}  # noqa: PTH109
        spec = SimpleNamespace(id=name, popen=True, chdir=None, env={})
        remote = SimpleNamespace(platform=sys.platform, **host)
        self.gateway = SimpleNamespace(id=name, spec=spec, _rinfo=lambda: remote)
        self.nodemanager = SimpleNamespace(roots=[], testrunuid=identity["testrunuid"])
        versions = {"version": sys.version, "platform": platform.system()}
        self.workerinfo = {
            "id": name,
            "spec": spec,
            "sysplatform": sys.platform,
            **host,
            **versions,
        }
        self.workeroutput: Message

    def __repr__(self) -> str:
        return f"<WorkerNode {self.gateway.id}>"


class Nodes:
    def __init__(self, config: pytest.Config, xdist_count: int, basetemp: str | None) -> None:
        """`xdist_count` is the user's `-n`. `basetemp` is that of an earlier controller."""
        self.xdist_count = xdist_count
        self._config = config
        self._basetemp = basetemp
        self._nodes: dict[str | None, WorkerNode] = {}
        self._node_ids: list[str] = []
        self._uid = ""

    def add(self, name: str, identity: Message) -> Message:
        """Return what the worker must know before pytest configures it."""
        node = WorkerNode(self._config, identity)
        if not self._nodes:
            self._uid = identity["testrunuid"]
            self._open_basetemp()
            _make_coverage_distributed(self._config)
            specs = [node.gateway.spec] * identity["workercount"]
            self._call("pytest_xdist_setupnodes", config=self._config, specs=specs)
        self._nodes[name] = node
        self._call("pytest_configure_node", node=node)
        self._call("pytest_testnodeready", node=node)
        if self._node_ids:
            self._call("pytest_xdist_node_collection_finished", node=node, ids=self._node_ids)
        return {
            "input": packed(node.workerinput),
            "basetemp": self._basetemp,
            "xdist_count": self.xdist_count,
        }

    def collected(self, node_ids: list[str]) -> None:
        self._node_ids = node_ids
        for node in self._nodes.values() if node_ids else ():
            self._call("pytest_xdist_node_collection_finished", node=node, ids=node_ids)

    def down(self, name: str, output: str | None, error: str | None) -> None:
        if node := self._nodes.get(name):
            if output:
                node.workeroutput = unpacked(output)
            self._call("pytest_testnodedown", node=node, error=error)

    def label(self, report: Any, name: str | None) -> None:
        """Without `-n`, a report looks as it does in plain pytest."""
        if self.xdist_count and (node := self._nodes.get(name)):
            report.node, report.worker_id, report.testrun_uid = node, node.gateway.id, self._uid

    def _open_basetemp(self) -> None:
        if self._basetemp:
            Path(self._basetemp).mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._config.option.basetemp:
                # Other pytest runs on this host remove an old folder that has no such file.
                lock = Path(self._basetemp, ".lock")
                lock.touch()
                self._config.add_cleanup(lambda: lock.unlink(missing_ok=True))
        elif factory := getattr(self._config, "_tmp_path_factory", None):
            self._basetemp = str(factory.getbasetemp())

    def _call(self, name: str, **arguments: Any) -> None:
        """Without xdist, such a hook exists only if a plugin has it as an optional one."""
        if hook := getattr(self._config.hook, name, None):
            hook(**arguments)


def _make_coverage_distributed(config: pytest.Config) -> None:
    """pytest-cov starts before anyone knows of workers, and expects them only with `-n`."""
    controller: Any = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller and not hasattr(controller, "configure_node"):
        controller.__class__ = sys.modules[type(controller).__module__].DistMaster
        controller.cov._warn_no_data = controller.cov._warn_unimported_source = False
