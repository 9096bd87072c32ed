"""The peak figures of a cluster's devices: the user's own, or else the catalogue's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from planner.errors import ConfigError
from planner.spec.catalogue import Figures, device_sheet, plain_name
from planner.spec.cluster import Cluster, DeviceSpec
from planner.spec.files import Document


class OwnFigures(Document):
    """The file that `--figures` names."""

    kinds: dict[str, Figures]

    @classmethod
    def _noun(cls) -> str:
        return "file of figures"


def figures_by_kind(cluster: Cluster, own: Path | None = None) -> dict[str, Figures]:
    """Find the figures of every device but this machine's CPU. Raise `ConfigError` for one that has none."""
    given = OwnFigures.load(own).kinds if own else {}
    return {device.kind or "": _figures(device, given) for device in cluster.devices if not is_this_cpu(device)}


def is_this_cpu(device: DeviceSpec) -> bool:
    """Whether a device is this machine's CPU, which is timed rather than looked up."""
    return device.kind in (None, "cpu") and device.local and device.device in (None, "cpu")


def _figures(device: DeviceSpec, given: Mapping[str, Figures]) -> Figures:
    refusal = f"Device {device.name!r} cannot be estimated:"
    if device.kind is None:
        raise ConfigError(f'{refusal} it has no kind. Give it one of the catalogue, as in "kind": "RTX-3090".')
    try:
        own = (figures for kind, figures in given.items() if plain_name(kind) == plain_name(device.kind))
        return given.get(device.kind) or next(own, None) or device_sheet(device.kind)
    except ValueError as error:
        hint = f"Your own figures are for: {', '.join(given)}." if given else "For another, give --figures FILE."
        raise ConfigError(f"{refusal} {error} {hint}") from None
