import pytest

from planner.driver.command_queue import CommandQueue
from planner.protocol.job_messages import WriteWeights


@pytest.fixture
def sent(monkeypatch):
    """A list that gains the name of each weight whose values are sent to a worker."""
    names, ask = [], CommandQueue.ask_one

    def spy(self, questions):
        writes = [question.entries for question in questions.values() if isinstance(question, WriteWeights)]
        names.extend(key for entries in writes for key, entry in entries.items() if "weight" in entry)
        return ask(self, questions)

    monkeypatch.setattr(CommandQueue, "ask_one", spy)
    return names
