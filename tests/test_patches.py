"""The registry of patches."""

import itertools
import threading
import types

import pytest

from planner import patches


def tagging(tag):
    return lambda plain, *args: plain(*args) + tag


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_on_one_function_are_undone_in_any_order(order):
    owner = types.SimpleNamespace(function=(plain := lambda: ""))
    made = {tag: patches.wrap(owner, "function", tagging(tag), "pipeline", "A test.") for tag in "abc"}
    for tag in order:
        assert owner.function() == "".join(made)
        made.pop(tag).undo()
    assert owner.function is plain


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_equal_values_in_a_new_attribute_are_undone_in_any_order(order):
    owner = types.SimpleNamespace()
    made = [patches.replace(owner, "flag", False, "thread", "A test.") for _ in order]
    for index in order:
        assert owner.flag is False
        made[index].undo()
    assert not vars(owner)


def test_a_strangers_patch_on_top_stays_and_no_longer_reaches_ours():
    owner = types.SimpleNamespace(function=lambda: "")
    with patches.wrap(owner, "function", tagging("ours"), "launch", "A test.") as patch:
        assert patch in patches.active()
        ours = owner.function
        owner.function = lambda: ours() + "theirs"
    assert owner.function() == "theirs"
    assert patch not in patches.active()


def test_inherited_methods_and_class_methods_are_wrapped():
    class Base:
        def method(self):
            return "method"

        @classmethod
        def maker(cls):
            return cls.__name__

    class Derived(Base): ...

    with patches.together(patches.wrap(Derived, n, tagging("!"), "launch", "A test.") for n in ("method", "maker")):
        assert (Derived().method(), Derived.maker(), Base.maker()) == ("method!", "Derived!", "Base")
    assert not {"method", "maker"} & vars(Derived).keys()


def test_other_threads_do_not_see_a_threads_patch():
    owner, seen = types.SimpleNamespace(function=lambda: ""), []
    with patches.wrap(owner, "function", tagging("mine"), "thread", "A test."):
        (thread := threading.Thread(target=lambda: seen.append(owner.function()))).start()
        thread.join()
        assert [owner.function(), *seen] == ["mine", ""]


def test_shared_patches_last_until_the_last_hold_is_released_or_dropped():
    owner = types.SimpleNamespace(function=lambda: "")

    @patches.Shared
    def shared():
        yield patches.wrap(owner, "function", tagging("once"), "tensors", "A test.")

    first, second = shared(), shared()
    first.release()
    first.release()
    assert owner.function() == "once"
    del second
    assert owner.function() == ""
