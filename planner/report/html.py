"""Self-contained pages, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from planner.report import wording
from planner.report.diagnosis import Diagnosis, diagnose
from planner.report.markup import Content, render, tag
from planner.report.pipeline_chart import cluster_chart, colour, layer_chart
from planner.report.timeline_chart import KINDS, timeline_chart
from planner.spec.plan import Plan
from planner.spec.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from planner.report.suggestions import Suggestion
    from planner.report.sweep import Sweep

_MOST_DEVICES = 32


def report_page(diagnosis: Diagnosis, suggestions: Sequence[Suggestion] | None = None) -> str:
    """Render the whole report. `suggestions` is None where none were sought."""
    plan = diagnosis.plan
    return _page(
        f"{plan.profile.name}: training plan",
        _header(plan.profile.name, wording.overview(plan), wording.is_estimated(plan.profile)),
        tag("section", "lead", tag("p", "", " ".join(diagnosis.sentences)), _suggestions(suggestions)),
        _figures(diagnosis),
        _pipeline(diagnosis),
        _timelines(diagnosis),
        _breakdown(diagnosis),
        tag("div", "pair", _memory(diagnosis), _baselines(plan)),
        _section("Stages", "Times are for one micro-batch.", _stage_table(plan), tag("p", "note", wording.proof(plan))),
    )


def plan_fragment(plan: Plan) -> str:
    """Render a plan for a notebook. Its styles apply only within it."""
    diagnosis = diagnose(plan)
    header = _header(plan.profile.name, wording.overview(plan), wording.is_estimated(plan.profile))
    lead = tag("section", "lead", tag("p", "", " ".join(diagnosis.sentences)))
    return render(
        tag("div", "planner", _style(), header, lead, _figures(diagnosis), _pipeline(diagnosis), _timelines(diagnosis))
    )


def sweep_page(sweep: Sweep) -> str:
    """Render the speed and the best plan of each case of a sweep."""
    best = max(point.samples_per_s for point in sweep.points)
    bars = [
        _bar(
            point.label,
            {"forward": point.samples_per_s},
            best,
            f"{point.samples_per_s:,.1f}" if point.plan else "no plan fits",
        )
        for point in sweep.points
    ]
    rows = [
        (p.label, wording.overview(p.plan), wording.listed(p.plan.devices), format_seconds(p.plan.predicted.step_s))
        if p.plan
        else (p.label, p.reason or "", "", "")
        for p in sweep.points
    ]
    return _page(
        f"{sweep.name}: speed by {sweep.varied}",
        _header(sweep.name, f"Simulated speed by {sweep.varied}", sweep.estimated),
        _section("Samples in a second", "Each case has its own best plan.", tag("div", "bars", bars)),
        _section("Plans", "", _table((sweep.varied.capitalize(), "Best plan", "Devices", "Step"), rows)),
    )


def _page(title: str, *content: Content) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", title),
        _style(),
    ]
    body = tag("body", "planner-page", tag("main", "planner", content))
    return "<!DOCTYPE html>\n" + render(tag("html", "", tag("head", "", head), body, lang="en")) + "\n"


def _style() -> Element:
    return tag("style", "", resources.files("planner.report").joinpath("style.css").read_text(encoding="utf-8"))


def _header(name: str, subtitle: str, estimated: bool) -> Element:
    warning = tag("p", "estimated", wording.ESTIMATED) if estimated else None
    return tag("header", "", tag("h1", "", name), tag("p", "note", subtitle), warning)


def _section(title: str, note: str, *content: Content) -> Element:
    return tag("section", "", tag("h2", "", title), tag("p", "note", note) if note else None, content)


def _suggestions(suggestions: Sequence[Suggestion] | None) -> Content:
    if suggestions is None:
        return None
    if not suggestions:
        return tag("p", "note", "No faster link, faster device or further machine that was tried gains 3% or more.")
    items = [
        tag(
            "li",
            "",
            tag("b", "gain", f"{s.gain:.2f}x"),
            tag("span", "", f"{s.text}."),
            tag("span", "note", f"{format_seconds(s.step_s)} a step"),
        )
        for s in suggestions[:4]
    ]
    return [tag("h2", "", "What would help"), tag("ol", "", items)]


def _figures(diagnosis: Diagnosis) -> Element:
    plan = diagnosis.plan
    figures = [(f"{wording.time_word(plan)} step", format_seconds(diagnosis.predicted.step_s))]
    if diagnosis.measured:
        figures.append(("Measured step", format_seconds(diagnosis.measured.step_s)))
    figures.append(("Samples in a second", f"{plan.profile.rows_per_step / (diagnosis.step_s or 1):,.1f}"))
    for baseline in plan.explanation.baselines if plan.explanation else ():
        if baseline.name == "single device" and baseline.step_s:
            figures.append(("Over one device, simulated", f"{baseline.step_s / (plan.predicted.step_s or 1):.2f}x"))
    if plan.solver.gap < 1:
        figures.append(("Gap to the lower bound", f"{plan.solver.gap:.1%}"))
    return tag(
        "div", "figures", [tag("div", "", tag("b", "", value), tag("span", "note", name)) for name, value in figures]
    )


def _pipeline(diagnosis: Diagnosis) -> Element:
    reasons = [tag("li", "", line) for line in (*wording.rewrites(diagnosis.plan), *wording.left_out(diagnosis.plan))]
    return _section(
        "Pipeline",
        "Activations follow the arrows and gradients come back. A device or link in red is the bottleneck.",
        cluster_chart(diagnosis),
        tag("ul", "note", reasons) if reasons else None,
        tag("h3", "", "Layers, as tall as the time they take"),
        layer_chart(diagnosis),
    )


def _shown(plan: Plan) -> tuple[list[str], str]:
    """The devices that get a row, some of each stage, and a note if that is not all."""
    each = len(plan.devices) if len(plan.devices) <= _MOST_DEVICES else max(1, _MOST_DEVICES // len(plan.stages))
    names = list(dict.fromkeys(name for stage in plan.stages for name in stage.devices[:each]))
    return names, f"{len(names)} of {len(plan.devices)} devices are shown." * (len(names) < len(plan.devices))


def _timelines(diagnosis: Diagnosis) -> Element:
    names, note = _shown(diagnosis.plan)
    steps = {wording.time_word(diagnosis.plan): diagnosis.predicted, "Measured": diagnosis.measured}
    span_s = max(step.step_s for step in steps.values() if step)
    charts = [
        [tag("h3", "", f"{title}: {format_seconds(step.step_s)}"), timeline_chart(step, names, span_s)]
        for title, step in steps.items()
        if step
    ]
    return _section("One step", note, _legend(KINDS), charts)


def _breakdown(diagnosis: Diagnosis) -> Element:
    names, note = _shown(diagnosis.plan)
    classes = {key.removesuffix("_s"): label for key, label in wording.PARTS.items()}
    bars = []
    for name in names:
        parts = {css: getattr(diagnosis.breakdown[name], f"{css}_s") for css in classes}
        hints = {css: f"{classes[css]}: {format_seconds(seconds)}" for css, seconds in parts.items()}
        busy = f"computes {parts['compute'] / (diagnosis.step_s or 1):.0%}"
        bars.append(_bar(name, parts, diagnosis.step_s, busy, hints))
    source = "measured" if diagnosis.measured else wording.time_word(diagnosis.plan).lower()
    return _section(f"Where the {source} step goes", note, _legend(classes), tag("div", "bars", bars))


def _memory(diagnosis: Diagnosis) -> Element:
    plan = diagnosis.plan
    predicted, measured = plan.predicted.memory_bytes, diagnosis.measured.memory_bytes if diagnosis.measured else {}
    stage_of = {name: index for index, stage in reversed(list(enumerate(plan.stages))) for name in stage.devices}
    bars = []
    for name in _shown(plan)[0]:
        whole = plan.predicted.offered_bytes.get(name) or max(predicted.values(), default=0)
        bars.append(_bar(name, {colour(stage_of[name]): predicted.get(name, 0)}, whole, wording.memory_of(plan, name)))
        if name in measured:
            bars.append(_bar("", {"stage": measured[name]}, whole, f"{format_bytes(measured[name])} measured"))
    return _section(
        "Memory",
        " ".join([f"{wording.time_word(plan)} peak against each cap.", *wording.memory_warnings(plan)]),
        tag("div", "bars", bars),
    )


def _baselines(plan: Plan) -> Element | None:
    rivals = wording.rivals(plan)
    if not rivals:
        return None
    step_s = plan.predicted.step_s
    longest = max(step_s, *(rival.step_s or 0 for rival in rivals))
    rows: list[Content] = [_bar("This plan", {"forward": step_s}, longest, format_seconds(step_s))]
    for rival in rivals:
        if rival.step_s is None:
            rows.append([tag("span", "label", rival.name), tag("span", "note wide", rival.verdict)])
        else:
            value = f"{format_seconds(rival.step_s)}, {rival.step_s / (step_s or 1):.2f}x"
            rows.append(_bar(rival.name, {"stage": rival.step_s}, longest, value, {"stage": rival.verdict}))
    return _section("Baselines", "Simulated step time, and the plan's gain.", tag("div", "bars", rows))


def _stage_table(plan: Plan) -> Element:
    return _table(wording.STAGE_COLUMNS, wording.stage_rows(plan))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    head = tag("tr", "", [tag("th", "", column) for column in columns])
    body = [tag("tr", "", [tag("td", "", cell) for cell in row]) for row in rows]
    return tag("div", "scroll", tag("table", "", tag("thead", "", head), tag("tbody", "", body)))


def _legend(names: Mapping[str, str]) -> Element:
    return tag("div", "legend", [tag("span", "", tag("i", css), label) for css, label in names.items()])


def _bar(
    label: str, parts: Mapping[str, float], whole: float, value: str, hints: Mapping[str, str] | None = None
) -> Content:
    """One row of a `bars` grid. `parts` maps a colour's class to a length."""
    pieces = [
        tag("i", css, style=f"width:{min(1, part / (whole or 1)):.2%}", title=(hints or {}).get(css, value))
        for css, part in parts.items()
        if part > 0
    ]
    return [tag("span", "label", label, title=label), tag("div", "track", pieces), tag("span", "value", value)]
