"""The operations that make a call's result depend on its whole batch."""

from tests.support.loops.registry import operation


@operation(3)
def toggle_batch_norm(side):
    """Under the layout `summing`, replicas share its rows."""
    side.losses.clear()
    side.model.normalises = not side.model.normalises


@operation(3)
def toggle_router_loss(side):
    side.losses.clear()
    side.model.balances = not side.model.balances
