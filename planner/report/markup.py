"""HTML and SVG as a tree, so that no text can turn into markup."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

Content: TypeAlias = "Element | str | Iterable[Content] | None"


def tag(name: str, css: str = "", *content: Content, **attributes: str | float) -> Element:
    """An element with its classes, content and attributes. `text_anchor` is written `text-anchor`."""
    element = Element(name, {"class": css} if css else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), value if isinstance(value, str) else f"{round(value, 2):g}")
    _append(element, content)
    return element


def render(element: Element) -> str:
    """Write an element as HTML, with its text escaped."""
    return tostring(element, encoding="unicode", method="html")


def picture(label: str, width: float, height: float, *content: Content) -> Element:
    """An SVG element of this size, with a label for screen readers."""
    return tag("svg", "", *content, viewBox=f"0 0 {width:g} {height:g}", role="img", aria_label=label)


def text(css: str, words: str, x: float, y: float, most: int = 200) -> Element:
    """SVG text, which cannot wrap, so it is cut and shown whole on hovering."""
    if len(words) <= most:
        return tag("text", css, words, x=x, y=y)
    head = most // 2
    short = words[:head] + "\N{HORIZONTAL ELLIPSIS}" + words[len(words) - (most - head - 1) :]
    return tag("text", css, short, tag("title", "", words), x=x, y=y)


def _append(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str):
        if len(element):
            element[-1].tail = (element[-1].tail or "") + content
        else:
            element.text = (element.text or "") + content
    elif content is not None:
        for item in content:
            _append(element, item)
