"""Commands to the workers, gathered into few messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from planner.driver.session import PendingReply, Session
from planner.errors import WorkerError
from planner.protocol.errors import RemoteError
from planner.protocol.job_messages import CommandList
from planner.protocol.link_messages import Message

Command = tuple[int | None, Message]


class CommandQueue:
    """Gathers the commands for each worker, and sends them with the next question.

    A change of the training state reaches every worker exactly once, even if Ctrl-C or an error interrupts that
    question, so the workers never disagree about which steps were taken.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.serial = 0
        """Counts the changes that are sure to reach the workers."""
        self._unconfirmed: dict[str, list[Command]] = {name: [] for name in session.workers}
        self._unsent: dict[str, list[Command]] = {name: [] for name in session.workers}
        self._interrupted, self._aborts = False, 0

    def change(self, devices: Iterable[str], command: Message) -> None:
        """Queue a command that changes the training state."""
        self.serial += 1
        for device in devices:
            self._unconfirmed[device].append((self.serial, command))
            self._unsent[device].append((self.serial, command))

    def add(self, device: str, command: Message) -> None:
        """Queue a command that an interruption may drop."""
        self._settle()
        self._unsent[device].append((None, command))

    def send(self, device: str) -> None:
        """Start the worker on what is queued."""
        self._settle()
        self._interrupted = True
        self.session.post(device, CommandList(self._take(device)))
        self._interrupted = False

    def send_all(self) -> None:
        """Start every worker on what is queued."""
        for device in [device for device, commands in self._unsent.items() if commands]:
            self.send(device)

    def aborts(self) -> int:
        """How often the work that was under way has been given up."""
        self._settle()
        return self._aborts

    def wait(self, replies: Mapping[str, PendingReply]) -> dict[str, Any]:
        """The values of these replies. If a worker has raised, all give up what they were doing."""
        try:
            return self.session.wait(replies)
        except RemoteError:
            self._interrupted = True
            self._settle()
            raise

    def ask_later(self, questions: Mapping[str, Message]) -> Callable[[], dict[str, Any] | None]:
        """Like `ask_one`, without the wait. The function does that, and gives None if the answers will never come.

        Whatever kept them is left for the next question to raise.
        """
        self._settle()
        self._interrupted = True
        replies = {d: self.session.request(d, CommandList([*self._take(d), (None, q)])) for d, q in questions.items()}
        self._interrupted = False

        def answers() -> dict[str, Any] | None:
            if not all(reply.done for reply in replies.values()):
                try:
                    self.session.wait(replies)
                except WorkerError:
                    return None
            return {device: reply.value[-1] for device, reply in replies.items()}

        return answers

    def ask(self, questions: Mapping[str, Iterable[Message]]) -> dict[str, list[Any]]:
        """Send what is queued and these questions, and return their answers. No questions only wait for the worker."""
        self._settle()
        asked = {device: [(None, question) for question in each] for device, each in questions.items()}
        self._interrupted = True
        return self._answers(asked, lambda: self.session.gather(self._lists(asked)))

    def ask_ahead(self, questions: Mapping[str, Iterable[Message]]) -> Callable[[], dict[str, list[Any]]]:
        """Like `ask`, whose wait is left to the function. Any other use of the queue before that gives the work up."""
        self._settle()
        asked = {device: [(None, question) for question in each] for device, each in questions.items()}
        self._interrupted = True
        replies = {device: self.session.request(device, own) for device, own in self._lists(asked).items()}
        self.session.let_send()
        return lambda: self._answers(asked, lambda: self.session.wait(replies))

    def _lists(self, asked: Mapping[str, Sequence[Command]]) -> dict[str, CommandList]:
        return {device: CommandList([*self._take(device), *own]) for device, own in asked.items()}

    def _answers(self, asked: Mapping[str, Sequence[Command]], wait: Callable[[], Any]) -> dict[str, list[Any]]:
        try:
            answers = wait()
        except (RemoteError, KeyboardInterrupt):
            self._settle()  # Now, or the other workers would go on waiting for the one that stopped.
            raise
        self._interrupted = False
        for device in asked:
            self._unconfirmed[device].clear()
        return {device: answers[device][len(answers[device]) - len(own) :] for device, own in asked.items()}

    def ask_one(self, questions: Mapping[str, Message]) -> dict[str, Any]:
        """Like `ask`, with one question for each device."""
        return {device: answer for device, [answer] in self.ask({d: [q] for d, q in questions.items()}).items()}

    def interrupt(self) -> None:
        """Give up what was queued or started, changes excepted."""
        self._interrupted = True

    def _take(self, device: str) -> list[Command]:
        commands, self._unsent[device] = self._unsent[device], []
        return commands

    def _settle(self) -> None:
        if self._interrupted:
            self._aborts += 1
            self.session.abort()
            self._unsent = {device: list(changes) for device, changes in self._unconfirmed.items()}
            self._interrupted = False
