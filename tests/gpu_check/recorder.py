"""A pytest plugin that writes each event at once, so that a killed run keeps what it found."""

import json
import math
import os
import time

FILE = "DPAR_TEST_EVENTS"
DEADLINE = "DPAR_TEST_DEADLINE"
OUT_OF_TIME = "out of time"


def seconds_left():
    """A launch of many cases stops by itself, while their outcomes can still be recorded."""
    return max(0, float(os.environ.get(DEADLINE, math.inf)) - time.time())


def _record(event, test, text=""):
    with open(os.environ[FILE], "a") as file:
        print(json.dumps([event, test, text]), file=file)


def _record_report(report):
    text = report.longreprtext
    if report.skipped and isinstance(report.longrepr, tuple):
        text = report.longrepr[2].split(": ", 1)[-1]  # After the exception's name.
    _record(report.outcome, report.nodeid, text)


def pytest_collectreport(report):
    if not report.passed:
        _record_report(report)


def pytest_collection_finish(session):
    for item in session.items:
        _record("not reached", item.nodeid)


def pytest_runtest_logstart(nodeid):
    _record("unfinished", nodeid)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _record_report(report)
