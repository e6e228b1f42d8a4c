"""How the standstill watch of one rank reaches the others."""

from collections.abc import Callable

from mpi4py import MPI

from dpar.faults.mailbox import Mailbox
from dpar.faults.report import Stillness
from dpar.faults.watchdog import Watchdog


class Peers:
    """The ranks of `watchdog`, for one thread to question. Making this is collective."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog, self.names = watchdog, watchdog.names
        self.rank = watchdog.comm.rank
        self.answers: dict[int, Stillness] = {}  # To the latest question, by rank.
        self._mailbox = Mailbox(MPI.Intracomm(watchdog.comm.Dup()))
        self._question = 0

    @property
    def may_speak(self) -> bool:
        """Only the first and the last rank ask, so the work grows with the ranks and no faster."""
        return self.rank in (0, len(self.names) - 1)

    def ask(self) -> None:
        """Have `serve` fill `answers` anew."""
        self.answers, self._question = {}, self._question + 1
        for rank in range(len(self.names)):
            self._mailbox.send(rank, "question", self._question)

    def serve(self, answer: Callable[[], Stillness]) -> None:
        """Answer the others' questions, and take in their answers."""
        for sender, message in self._mailbox.receive():
            match message:
                case ("question", number):
                    self._mailbox.send(sender, "answer", number, answer())
                case ("answer", number, stillness) if number == self._question:
                    self.answers[sender] = stillness
