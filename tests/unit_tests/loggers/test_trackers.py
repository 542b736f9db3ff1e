import threading

import pytest

from meshtune.components.loggers import trackers
from meshtune.components.loggers.trackers import Trackers


class Recorder:
    name = "recorder"

    def __init__(self, failing_starts=0, failing_sends=0):
        self.failing = {"start": failing_starts, "send": failing_sends}
        self.lines, self.starts, self.outcome = [], 0, None
        self.may_answer, self.has_lines = threading.Event(), threading.Event()
        self.may_answer.set()

    def start(self):
        self._answer("start")
        self.starts += 1

    def send(self, lines):
        self._answer("send")
        self.lines += [(line.step, line.values) for line in lines]
        self.has_lines.set()

    def finish(self, outcome):
        self.outcome = outcome

    def _answer(self, call):
        self.may_answer.wait()
        if self.failing[call]:
            self.failing[call] -= 1
            raise ConnectionError("no way to https://me:secret@host")


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(trackers, "_SECONDS_BETWEEN_SENDS", 0.001)


def log_steps(group, count):
    for step in range(1, count + 1):
        group.log({"step": step, "any_new_key": step / 2, "unknown_here": None})
    return [(step, {"any_new_key": step / 2}) for step in range(1, count + 1)]


def test_a_tracker_that_comes_back_gets_every_line_once_and_in_order(caplog):
    tracker = Recorder(failing_starts=2, failing_sends=3)
    tracker.may_answer.clear()
    group = Trackers([tracker])
    expected = log_steps(group, 1000)
    tracker.may_answer.set()
    assert tracker.has_lines.wait(60)
    group.close("stopped")
    assert (tracker.lines, tracker.starts, tracker.outcome) == (expected, 1, "stopped")
    assert caplog.messages == [
        "recorder failed (no way to https://***@host). Training goes on, and retries.",
        "recorder works again, and has caught up.",
    ]


def test_a_tracker_that_hangs_or_fails_holds_up_neither_the_run_nor_another_tracker(caplog, monkeypatch):
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.05)
    hanging, failing, working = Recorder(), Recorder(failing_sends=10**9), Recorder()
    hanging.may_answer.clear()
    group = Trackers([hanging, failing, working])
    expected = log_steps(group, 1)
    assert working.has_lines.wait(60)
    group.close("finished")
    assert (hanging.lines, failing.lines, working.lines) == ([], [], expected)
    assert caplog.text.count("recorder lacks the metrics from step 1 on") == 2
    hanging.may_answer.set()
