"""The controller's dealings with xdist's workers: their line to the broker, their likeness, their loss."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import execnet
import pytest

from fmha_harness.kernels.resolve import DEFAULT_KERNEL
from fmha_harness.plugin.collection import IDLE
from fmha_harness.plugin.news import Announce
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.broker import Message, Reply
from fmha_harness.running.runner import Runner

NEWS = "news"
"""The verb of a message that is for the controller, not the broker."""


def has_remote_workers(config: pytest.Config) -> bool:
    specs = config.getoption("tx", None) or ()
    return any(key in spec for spec in specs for key in ("ssh=", "socket=", "via="))


class Workers:
    def __init__(self, config: pytest.Config, runner: Runner, announce: Announce) -> None:
        self._config = config
        self._runner = runner
        self._announce = announce
        self._specs: Sequence[Any] = ()
        self._alive: set[str] = set()
        self._machines: dict[str, str] = {}
        self._launches: dict[str, dict[str, Any]] = {}
        self._cases: dict[str, str | None] = {}
        """The id of each kernel test's case, where it is known before the test runs."""
        self._ended: set[str] = set()
        self._lost_one = False
        self._collected: set[str] = set()
        self._gone: list[str] = []
        """What to tell of the machines that no longer answer."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self._specs = specs

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec, channel = node.gateway.spec, node.gateway.newchannel()

        def reply(answer: object) -> None:
            with suppress(OSError):  # it was lost, and the end of its channel is about to say so
                channel.send(answer)

        channel.setcallback(partial(self._receive, node.gateway.id, reply), endmarker=None)
        node.workerinput["fmha"] = {
            "line": channel,
            "machine": None if _host(spec) else self._runner.host.machine.to_wire(),
            "gates": self._runner.host.gates,
            "neighbours": sum(_host(other) == _host(spec) for other in self._specs) or 1,
        }
        node.workerinput[IDLE] = _is_idle(node)
        if not _is_idle(node):
            self._alive.add(node.gateway.id)
        self._runner.close()  # the workers launch; we only had to describe the kernel

    def _receive(self, worker: str, reply: Reply, message: Message | None) -> None:
        """Runs in execnet's thread for that worker."""
        if message is None:
            self._runner.broker.drop(reply)
        elif message[0] != NEWS:
            self._runner.broker.handle(reply, message)
        else:
            subject, body = message[1]
            if subject == "machine":
                self._machines[worker] = body
            elif subject == "cases":
                self._cases = body
            elif subject == "launch":
                self._launches[worker] = body
            else:
                self._announce(subject, body)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        """An A100 box and an H100 box collect the same ids, so xdist would share the cases out."""
        worker, (first, expected) = node.gateway.id, next(iter(self._machines.copy().items()), ("", ""))
        self._collected.add(worker)
        if (found := self._machines.get(worker, expected)) != expected:
            pytest.exit(
                f"the workers' machines must be alike, but {first} has {expected}, and {worker} has {found}. "
                "Run each kind by itself, or hide GPUs with CUDA_VISIBLE_DEVICES",
                pytest.ExitCode.USAGE_ERROR,
            )

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """xdist next starts a worker from the node's spec, and ends the whole run if that fails."""
        gateway = node.gateway
        self._alive.discard(gateway.id)
        self._lost_one |= error is not None
        if error is None or not _host(gateway.spec) or _answers(node):
            return
        self._gone.append(f"{_host(gateway.spec)} no longer answers, so {gateway.id} was not replaced")
        if len(self._collected) < len(self._specs):  # the others would wait for it for ever
            pytest.exit(f"{self._gone[-1]}; leave it out, or mend it", pytest.ExitCode.USAGE_ERROR)
        gateway.spec = execnet.XSpec(f"popen//execmodel={gateway.spec.execmodel}//{IDLE}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodeready(self, node: Any) -> None:
        if _is_idle(node):
            node.shutdown()  # schedulers give no test to a worker that is shutting down

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except RuntimeError:  # xdist has run out of workers; `abandoned` accounts for their tests
            if self._alive or not self._gone:
                raise
            return True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for notice in self._gone:
            terminalreporter.write_line(notice, yellow=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        if crashitem in self._cases and crashitem not in self._ended:
            worker = report.node.gateway.id
            launch = self._launches.get(worker, {})
            known = launch if launch.get("test") == crashitem else {}
            result = self._error(crashitem, f"worker {worker} was lost during this test", known)
            report.fmha_results = [result.to_json()]
            if result.argv:
                report.longrepr = text.failure(result, self._runner.settings.cwd)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._cases and (report.when != "setup" or not report.passed):
            self._ended.add(report.nodeid)

    def abandoned(self) -> Iterator[Result]:
        """The kernel tests that never ran because xdist gave up on replacing workers."""
        for test in self._cases if self._lost_one else ():
            if test not in self._ended:
                yield self._error(test, "not run: a worker was lost, and none took its place", {})

    def remote_machine(self) -> str | None:
        return next(iter(self._machines.values()), None) if any(map(_host, self._specs)) else None

    def _error(self, test: str, message: str, known: dict[str, Any]) -> Result:
        kernel = self._runner.settings.kernel or DEFAULT_KERNEL
        fields: dict[str, Any] = {
            "test": test,
            "id": self._cases[test] or test,
            "argv": [],
            "kernel": kernel,
            "device": "none",
        }
        return Result(outcome=Outcome.ERROR, message=message, rules=[], **(fields | known))


def _is_idle(node: Any) -> bool:
    return bool(getattr(node.gateway.spec, IDLE))


def _answers(node: Any) -> bool:
    spec = copy.copy(node.gateway.spec)
    spec.id = f"{spec.id}-probe"
    try:
        node.nodemanager.group.makegateway(spec).exit()
    except Exception:  # execnet's errors have no common base
        return False
    return True


def _host(spec: Any) -> str | None:
    """None for a child process of the controller."""
    if spec.socket:
        return str(spec.socket).rpartition(":")[0] or "localhost"
    remote: str | None = spec.ssh or spec.vagrant_ssh or spec.via
    return remote
