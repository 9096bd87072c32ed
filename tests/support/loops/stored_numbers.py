"""The operations on the numbers that a forward stores for the loop to read."""

from tests.support.loops.registry import operation


@operation(4)
def toggle_log(side):
    side.losses.clear()
    side.model.logs = not side.model.logs


@operation(1, ["clear", "replace"])
def reset_log(side, how):
    side.model.log["total"] = 0.0
    if how == "clear":
        side.model.log["sizes"].clear()
    else:
        side.model.log["sizes"] = []
