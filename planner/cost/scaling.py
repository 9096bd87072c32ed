"""A profile's memory figures for calls of other sizes than the one that was measured. They err on the high side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from planner.cost.ranges import Tables
from planner.spec.profile import Attention, Layer, Profile, Timing

_NO_ATTENTION = Attention(mask_bytes_per_sample=0, score_bytes_per_sample=0, arguments="")
_SQUARES_AT_ONCE = 3
"""How many masks or tables of scores attention has at one time, besides those that it saves."""


class _Growth:
    """How the bytes of one layer change from the measured call to another."""

    def __init__(self, old: Layer, new: Layer, lengthened: float, cast_bytes: float) -> None:
        """`lengthened` is the growth of what crosses its cuts. `cast_bytes` of what it saves may be weights."""
        self._old, self._new, self._cast_bytes = old, new, cast_bytes
        before, after = old.computed_bytes_per_sample, new.computed_bytes_per_sample
        self._factor = after / before if before else 1
        self._lengthened = min(lengthened, self._factor)
        self._beyond = after - self._lengthened * before
        """The values that outgrow the length. For all that is known, they are the very ones that are saved."""

    def _grown(self, nbytes: float, rows: int = 1) -> float:
        if self._lengthened <= 1:
            return nbytes * self._factor
        return max(nbytes * self._factor, nbytes * self._lengthened + self._beyond * rows)

    def _squares(self, fused: bool) -> float:
        """What attention needs for each sample, beyond its part of the measured bytes."""
        old, new = self._old.attention, self._new.attention
        if new is None or (old is None and self._factor <= 1):
            return 0
        old = old or _NO_ATTENTION
        masks = max(new.mask_bytes_per_sample - self._factor * old.mask_bytes_per_sample, 0)
        if fused and new.arguments == old.arguments:
            return masks
        return masks + max(new.score_bytes_per_sample - self._factor * old.score_bytes_per_sample * (not fused), 0)

    def saved(self, nbytes: float, *, fused: bool = False) -> float:
        """The bytes that the layer saves for each sample, at the new shape."""
        return max(self._grown(nbytes), min(nbytes, nbytes * self._factor + self._cast_bytes)) + self._squares(fused)

    def temporary(self, nbytes: float, rows: int, *, fused: bool, forward_bytes: float | None) -> int:
        """A micro-batch's temporary memory. It never shrinks, since it may be as large as a weight whatever the inputs
        are."""
        grown = max(self._grown(nbytes, rows), nbytes)
        if forward_bytes is not None:  # Without gradients, what training would save is temporary too.
            most = nbytes + forward_bytes * rows
            grown = min(grown + self._grown(self._old.saved_bytes_per_sample) * rows, most)
        return int(grown + _SQUARES_AT_ONCE * self._squares(fused) * rows)


def rescaled(
    profile: Profile,
    described: Sequence[Mapping[str, Any]],
    cast_bytes: Sequence[float],
    forward_bytes: Sequence[float] | None,
) -> Profile:
    """The profile of a call whose layers have the `described` fields. What was measured grows with those.

    A call without gradients has `forward_bytes`: for each layer, the most that one row's values take at a time.
    """
    layers = [layer.model_copy(update=fields) for layer, fields in zip(profile.layers, described, strict=True)]
    cuts = [
        new.output_bytes_per_sample / old.output_bytes_per_sample if old.output_bytes_per_sample else float("inf")
        for old, new in zip(profile.layers[:-1], layers, strict=False)
    ]
    growths = [
        _Growth(old, new, min(cuts[max(at - 1, 0) : at + 1], default=float("inf")), cast)
        for at, (old, new, cast) in enumerate(zip(profile.layers, layers, cast_bytes, strict=True))
    ]

    def grown_layer(layer: Layer, growth: _Growth) -> Layer:
        saved, deferred = layer.saved_bytes_per_sample, layer.deferred_bytes_per_sample
        return layer.model_copy(
            update={
                "saved_bytes_per_sample": growth.saved(saved),
                "deferred_bytes_per_sample": deferred and growth.saved(deferred, fused=True),
            }
        )

    def grown_timing(timing: Timing) -> Timing:
        fused, saved = set(timing.fused_attention), timing.saved_bytes_per_sample
        temporary = timing.temporary_bytes and tuple(
            growths[at].temporary(
                nbytes,
                timing.microbatch_size,
                fused=at in fused,
                forward_bytes=forward_bytes[at] if forward_bytes else None,
            )
            for at, nbytes in enumerate(timing.temporary_bytes)
        )
        saved = saved and tuple(growths[at].saved(nbytes, fused=at in fused) for at, nbytes in enumerate(saved))
        return timing.model_copy(update={"temporary_bytes": temporary, "saved_bytes_per_sample": saved})

    timings = tuple(map(grown_timing, profile.timings))
    return profile.model_copy(update={"layers": tuple(map(grown_layer, layers, growths)), "timings": timings})


def enlarged(profile: Profile, factor: float, *, temporaries: bool = True) -> Profile:
    """The profile of a call whose activations are so many times as large."""

    def layer(old: Layer) -> Layer:
        return old.model_copy(update={name: n and n * factor for name, n in old if name.endswith("_per_sample")})

    def timing(old: Timing) -> Timing:
        fields = ("saved_bytes_per_sample", "temporary_bytes")[: 1 + temporaries]
        rows = {name: getattr(old, name) for name in fields}
        return old.model_copy(update={name: row and tuple(int(n * factor) for n in row) for name, row in rows.items()})

    return profile.model_copy(
        update={"layers": tuple(map(layer, profile.layers)), "timings": tuple(map(timing, profile.timings))}
    )


def _trainable_bytes(layer: Layer) -> int:
    return layer.parameter_bytes - layer.frozen_bytes


def _holding(layer: Layer, nbytes: float) -> Layer:
    """The layer with so many more bytes that neither train nor leave the device."""
    fields = ("parameter_bytes", "frozen_bytes", "anchored_bytes")
    return layer.model_copy(update={name: getattr(layer, name) + int(nbytes) for name in fields})


def for_inference(profile: Profile, *, accumulating: bool) -> Profile:
    """The profile of a call without gradients. A job's optimizer state, and its gradients so far, stay meanwhile."""
    if profile.mode == "inference":
        return profile
    copies = profile.optimizer_state_ratio + accumulating

    def with_state(layer: Layer) -> Layer:
        more = {"parameter_bytes": copies, "anchored_bytes": 1 + accumulating}
        return layer.model_copy(
            update={k: getattr(layer, k) + int(_trainable_bytes(layer) * n) for k, n in more.items()}
        )

    shared = (w.model_copy(update={"bytes": int(w.bytes * (1 + copies * w.trainable))}) for w in profile.shared_weights)
    layers = tuple(map(with_state, profile.layers))
    return profile.model_copy(update={"mode": "inference", "layers": layers, "shared_weights": tuple(shared)})


def with_gradients(profile: Profile) -> Profile:
    """The profile of a training call beside whose pending gradients stand those of earlier calls."""
    # These are never offloaded, as the optimizer's state may be.
    layers = [_holding(layer, _trainable_bytes(layer)) for layer in profile.layers]
    again = [w.model_copy(update={"trainable": False}) for w in profile.shared_weights if w.trainable]
    return profile.model_copy(update={"layers": tuple(layers), "shared_weights": (*profile.shared_weights, *again)})


def with_room_for(profile: Profile, call: Profile, size: int) -> Profile:
    """A profile whose every plan also holds a `call` without gradients, in micro-batches of `size` rows."""
    tables, rows = Tables(call), call.batch_size
    messages = tables.crossing_bytes[:-1] * rows + 2 * tables.crossing_bytes[1:] * size

    def layer(own: Layer, other: Layer) -> Layer:
        return _holding(own, other.input_bytes_per_sample * rows + other.result_bytes_per_sample * size)

    def timing(own: Timing) -> Timing:
        needed = tables.work(own.kind, size)[3] + messages.max()
        most = map(max, own.temporary_bytes or [0] * len(needed), needed.astype(int).tolist())
        return own.model_copy(update={"temporary_bytes": tuple(most)})

    layers, timings = map(layer, profile.layers, call.layers), map(timing, profile.timings)
    return profile.model_copy(update={"layers": tuple(layers), "timings": tuple(timings)})
