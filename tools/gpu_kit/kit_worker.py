"""A pytest plugin by which several processes share the tests, and go on where one crashed or hung.

A process claims a test by creating its file in the folder KIT_RESULTS, and then writes the outcome there.
"""

import faulthandler
import hashlib
import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

RESULTS = Path(os.environ["KIT_RESULTS"])
outcome: dict[str, str] = {}


def file_for(name: str) -> Path:
    return RESULTS / f"{hashlib.sha256(name.encode()).hexdigest()[:20]}.json"


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        status = "skipped" if "ModuleNotFoundError" in report.longreprtext else "failed"
        detail = report.longreprtext.splitlines()[-1] if status == "skipped" else report.longreprtext
        file_for(report.nodeid).write_text(json.dumps({"name": report.nodeid, "status": status, "detail": detail}))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.excinfo and call.excinfo.errisinstance(ModuleNotFoundError):
        outcome.update(status="skipped", detail=str(call.excinfo.value))
    elif not report.passed and outcome["status"] != "failed":
        outcome.update(status=report.outcome, detail=report.longreprtext + report.capstderr)
    return report


def pytest_runtestloop(session: pytest.Session) -> bool:
    (RESULTS / "names").write_text("".join(f"{item.nodeid}\n" for item in session.items))
    log = os.dup(1)
    for item in session.items:
        outcome.update(name=item.nodeid, status="passed", detail="")
        try:
            with file_for(item.nodeid).open("x") as file:
                json.dump(outcome | {"status": "started", "detail": os.environ["KIT_LOG"]}, file)
        except FileExistsError:
            continue
        # This ends the process even if it is stuck inside a driver.
        faulthandler.dump_traceback_later(float(os.environ["KIT_PATIENCE"]), exit=True, file=log)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        faulthandler.cancel_dump_traceback_later()
        file_for(item.nodeid).write_text(json.dumps(outcome))
        # After some errors, a process can never use the GPU again.
        if outcome["status"] == "failed":
            break
    return True
