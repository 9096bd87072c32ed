"""What the user is told when a call cannot run whole: the cause, the way that it runs instead, and what that costs."""

from __future__ import annotations

from planner.spec.units import format_bytes, format_seconds


def in_pieces(cause: object, pieces: int, step_s: float, whole_s: float) -> str:
    """`step_s` is the predicted step of a call in pieces, and `whole_s` that of the same plan without breaks."""
    cost = f"{format_seconds(step_s)} for a step, and {format_seconds(whole_s)} without the breaks"
    return f"The model runs in {pieces} pieces, which is exact. The plan predicts {cost}. The cause: {cause}"


def without_pieces(cause: object) -> str:
    """For a call that was opened, and that has no module which the workers could run."""
    return f"The model runs in the script's own process, which is exact: none of its modules can be a piece. {cause}"


def on_the_driver(cause: object, name: str, took_s: float, fetched_bytes: int, step_s: float | None) -> str:
    """`took_s` is the measured time of one forward, and `step_s` the predicted step on the workers."""
    fetching = f", with the fetching of {format_bytes(fetched_bytes)} of weights" * bool(fetched_bytes)
    beside = f"; a whole step on the workers is planned at {format_seconds(step_s)}" if step_s else ""
    cost = f"Its forward took {format_seconds(took_s)}{fetching}{beside}"
    return f"{name} runs in the script's own process, which is exact. {cost}. The cause: {cause}"


def no_room(cause: object, name: str, weights_bytes: int, gradients_bytes: int, free_bytes: int, where: str) -> str:
    """The refusal of a call that only the driver could run."""
    parts = {"weights": weights_bytes, "gradients": gradients_bytes}
    needs = " and ".join(f"{format_bytes(nbytes)} for {part}" for part, nbytes in parts.items() if nbytes)
    return (
        f"{cause} {name} could run in the script's own process, but that takes {needs}, and {where} has "
        f"{format_bytes(free_bytes)} free."
    ).lstrip()
