"""dpar.graphed. The topics share one launch."""

from tests.graphs import refusals, replays, train_command
from tests.support.oracle import suite_of

suite = suite_of(__file__, replays, refusals, train_command)

test_case, test_case_on_gpu = suite.tests()
