"""The output folder. Each of its files is replaced whole after every check."""

import json
import time
from collections import Counter
from dataclasses import asdict, dataclass, field

from planner.spec.files import write_text

LOG = "log.txt"
PROFILES = "profile-*.json"
MAX_PROFILES = 5
"""With the results, their table and the log, that makes 8 files."""
MAX_LOG_BYTES = 4 * 2**20


@dataclass
class Outcome:
    status: str = "not run"
    """Or `passed`, `failed` or `skipped`."""
    reason: str = ""
    seconds: float = 0.0
    figures: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)


class Results:
    """The outcome of each check, and the log and profiles that the checks leave in `scratch`."""

    def __init__(self, folder, scratch, *, rehearsal):
        self.problem = ""
        """Why the run ended early."""
        self._folder, self._scratch, self.rehearsal = folder, scratch, rehearsal
        self._machine, self._outcomes, self._began_s = {}, {}, time.monotonic()
        (scratch / LOG).touch()
        self.write()
        for stale in folder.glob(PROFILES):
            stale.unlink()

    @property
    def pending(self):
        return [name for name, outcome in self._outcomes.items() if outcome.status == "not run"]

    @property
    def passed(self):
        statuses = {outcome.status for outcome in self._outcomes.values()}
        return bool(statuses) and statuses <= {"passed", "skipped"} and not self.problem

    def begin(self, machine, names):
        self._machine, self._outcomes = machine, {name: Outcome() for name in names}
        self.write()

    def add(self, name, outcome):
        self._outcomes[name] = outcome
        self.write()
        print(f"{name}: {outcome.status} in {outcome.seconds:.0f} s. {details(outcome)}", flush=True)

    def summary(self):
        counts = Counter(outcome.status for outcome in self._outcomes.values())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "No check ran"
        caveat = "This was a rehearsal on emulated cards, and no run on hardware." * self.rehearsal
        return " ".join(filter(None, [f"{tally}, in {time.monotonic() - self._began_s:.0f} s.", self.problem, caveat]))

    def write(self):
        facts = {
            "rehearsal": self.rehearsal,
            "passed": self.passed,
            "summary": self.summary(),
            "machine": self._machine,
            "checks": {name: asdict(outcome) for name, outcome in self._outcomes.items()},
        }
        write_text(self._folder / "results.json", json.dumps(facts, indent=1) + "\n")
        write_text(self._folder / "results.md", self._table())
        write_text(self._folder / LOG, abridged((self._scratch / LOG).read_bytes()))
        for profile in self._scratch.glob(PROFILES):
            write_text(self._folder / profile.name, profile.read_text())

    def _table(self):
        machine = ", ".join(f"{name} {value}" for name, value in self._machine.items())
        lines = [self.summary(), "", machine, "", "| Check | Result | Seconds | Figures |", "|---|---|---|---|"]
        for name, outcome in self._outcomes.items():
            cell = details(outcome).replace("|", "\\|")
            lines.append(f"| `{name}` | {outcome.status} | {outcome.seconds:.0f} | {cell} |")
        return "\n".join(lines) + "\n"


def details(outcome):
    figures = [
        f"{name}: {value:.3g}" if isinstance(value, float) else f"{name}: {value}"
        for name, value in outcome.figures.items()
    ]
    return "; ".join(filter(None, [*figures, outcome.reason.partition("\n")[0][:300]]))


def abridged(log):
    if len(log) > MAX_LOG_BYTES:
        log = log[: MAX_LOG_BYTES // 2] + b"\n[...]\n" + log[-MAX_LOG_BYTES // 2 :]
    return log.decode(errors="replace")
