"""When a model is captured again, and when not."""

import peft
import pytest
import torch

from tests.support.parity import compare, hand_plan
from tests.support.tiny import CHAIN, Custom, captures, counted_captures, numbers

pytestmark = pytest.mark.usefixtures("workers")


def test_what_the_forward_never_reads_may_change(cluster):
    def loop(model, optimizer):
        for seed in range(3):
            model.outputs.append(model(numbers(4, 4, seed=seed)).sum())
            model.count += 1
            model.b.note = str(seed)
        sum(model.outputs).backward()

    assert captures(Custom(lambda m, x: m.chain(x), outputs=[], count=0), loop, cluster) == (1, [])


@pytest.mark.parametrize(
    "scale",
    [
        lambda m: len(m.scales),
        lambda m: len(getattr(m, "".join(["sca", "les"]))),
        lambda m: len(vars(m)["scales"]),
        lambda m: getattr(m.b, "later", 1),
    ],
    ids=["by name", "by a computed name", "through the dict", "while it is missing"],
)
def test_what_it_reads_in_any_way_is_followed(scale, cluster):
    def loop(model, optimizer):
        model(numbers(4, 4)).sum().backward()
        model.scales.append(None)
        model.b.later = 2
        model(numbers(4, 4)).sum().backward()

    assert captures(Custom(lambda m, x: m.chain(x) * scale(m), scales=[None]), loop, cluster)[0] == 2


class Notes:
    def __init__(self):
        self.scale = 1


@pytest.mark.parametrize(("looks", "count"), [(False, 1), (True, 2)])
def test_an_object_is_followed_only_if_the_forward_looks_into_it(looks, count, cluster):
    def loop(model, optimizer):
        for model.notes.scale in (2, 3):
            model(numbers(4, 4)).sum().backward()

    model = Custom(lambda m, x: m.chain(x) * (m.notes.scale if looks else 1), notes=Notes())
    assert captures(model, loop, cluster)[0] == count


def test_switching_between_known_variants_captures_nothing_again(cluster):
    config = peft.LoraConfig(r=2, target_modules=["a", "b", "c"], init_lora_weights=False)
    model = peft.get_peft_model(Custom(lambda m, x: m.chain(x) * (1 + m.training)), config)

    def loop(model, optimizer):
        found = []
        for seed in range(3):
            optimizer.zero_grad()
            model.train()(numbers(4, 4, seed=seed)).sum().backward()
            optimizer.step()
            with torch.no_grad():
                with model.disable_adapter():
                    found.append(model(numbers(4, 4)))
                found.append(model.eval()(numbers(4, 4)))
        return found

    with counted_captures() as capture:
        _, notes = compare(model, loop, cluster(), plan=hand_plan(model, (numbers(4, 4),), cluster(), CHAIN))
    assert (capture.call_count, notes) == (3, [])


def test_a_replaced_class_dict_code_or_default_is_followed(cluster):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Inverse(Notes):
        scale = property(lambda self: 1 / vars(self)["scale"])

    def loop(model, optimizer):
        def shifted(x, shift=1.0, *, slope=1.0):
            return slope * x + shift

        def waved(x, shift, *, slope):
            return (slope * x + shift).sin()

        model.finish, found = shifted, []
        edits = [
            (model, "unread", None),
            (model.b, "__class__", Doubling),
            (model.notes, "__dict__", {"scale": 3}),
            (model.notes, "__class__", Inverse),
            (model.c, "__dict__", vars(model.c) | {"forward": lambda x: model.a(x)}),
            (shifted, "__defaults__", (2.0,)),
            (shifted, "__kwdefaults__", {"slope": 2.0}),
            (shifted, "__code__", waved.__code__),
        ]
        for edit in edits:
            setattr(*edit)
            found += [model(numbers(4, 4)).detach() for _ in range(2)]
        return found

    model = Custom(lambda m, x: m.finish(m.chain(x) * m.notes.scale), notes=Notes())
    assert captures(model, loop, cluster) == (8, [])
