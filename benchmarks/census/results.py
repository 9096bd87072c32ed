"""The file of results, which has a line of JSON for each trial, and the tables made from it."""

import json
import re
from collections import Counter, defaultdict

MATCH, REFUSED, WRONG, NOT_PLAINLY = OUTCOMES = "match", "refused", "wrong", "does not train plainly"


def read(path):
    """The last result of each model. A line that a crash left unfinished does not count."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["name"]: result for result in (json.loads(line) for line in lines if line.endswith("}"))}


def append(path, result):
    with path.open("a") as file:
        file.write(f"\n{json.dumps(result)}")


def _short(cause):
    """A cause without folders and remedies."""
    cause = re.sub(r"[^\s(]*/(\w+\.py)", r"\1", cause).removeprefix("The model cannot be captured. ")
    return re.split(r"(?<=[a-z)`\]])\. (?=[A-Z])", cause)[0][:240].rstrip(".").replace("|", "\\|")


def _by_cause(title, causes):
    names = defaultdict(list)
    for name, cause in sorted(causes.items()):
        names[_short(cause)].append(name)
    rows = [f"| {', '.join(each)} | {cause} |" for cause, each in names.items()]
    return ["", f"### {title}", "", "| Models | Cause |", "|---|---|", *rows] if rows else []


def tables(results):
    """The counts, and all that does not match or runs whole, as Markdown."""
    results = list(results.values())
    lines = [f"| Task | Models | {' | '.join(map(str.capitalize, OUTCOMES))} |", "|---" * (2 + len(OUTCOMES)) + "|"]
    for task in [*sorted({result["task"] for result in results}), "all"]:
        counts = Counter(result["outcome"] for result in results if task in (result["task"], "all"))
        cells = " | ".join(str(counts[outcome]) for outcome in OUTCOMES)
        lines.append(f"| {task[0].upper()}{task[1:]} | {counts.total()} | {cells} |")
    matches = [result for result in results if result["outcome"] == MATCH]
    pieces = {each["name"]: each.get("around") or each["notes"][0] for each in matches if each.get("pieces")}
    unbroken = [each for each in matches if each["name"] not in pieces]
    whole = {each["name"]: next(iter(each["notes"]), "") for each in unbroken if not each["split"]}
    if matches:
        trained = counts.total() - counts[NOT_PLAINLY]
        lines += [
            "",
            f"Of the {trained} that train plainly, {len(matches)} match: {len(matches) / trained:.1%}. Among those, "
            f"{len(pieces)} run in pieces. Of the others, "
            f"{sum(each['captures'] > 1 for each in unbroken)} are captured again for the second shape, and "
            f"{len(whole)} run without micro-batches.",
        ]
    for outcome in (WRONG, REFUSED, NOT_PLAINLY):
        causes = {result["name"]: result["cause"] for result in results if result["outcome"] == outcome}
        lines += _by_cause(outcome.capitalize(), causes)
    return "\n".join(lines + _by_cause("Match, in pieces", pieces) + _by_cause("Match, without micro-batches", whole))
