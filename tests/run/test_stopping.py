"""How a stop proceeds, on a fake clock."""

import signal

import pytest

from dpar.run.stopping import Stop


@pytest.mark.parametrize(
    ("answers", "seconds", "orders", "code", "is_over"),
    [
        ([75], 0.5, [], None, False),
        ([75], 2, ["hang up"], None, False),
        ([75], 61, ["hang up"], None, True),
        ([75, 0], 59, ["hang up", "release"], 75, False),
        ([0, 0], 61, ["hang up", "release"], None, True),
        ([75, "unhandled"], 4, ["hang up", "release"], 75, False),
        ([75, "unhandled"], 6, ["hang up", "release"], 75, True),
        ([0, "gone"], 2, ["release"], 0, False),
        (["unhandled", "unhandled"], 0, [], None, True),
    ],
)
def test_the_job_ends_once_no_rank_needs_more_time(answers, seconds, orders, code, is_over):
    now, sent = [0.0], []
    stop = Stop(signal.SIGTERM, {"0", "1"}, 60, lambda word, *_: sent.append(word), lambda: now[0])
    for key, answer in enumerate(answers):
        stop.hear(str(key), answer)
    stop.is_over()
    now[0] = seconds
    assert (stop.is_over(), sent, stop.code) == (is_over, ["signal", *orders], code)
