"""A plugin for mypy. It finds what Python 3.8 lacks in the files that ruff holds to it, where ruff sees only syntax."""

from pathlib import Path

from mypy.plugin import Plugin

_HELD = (
    *(f"planner/{folder}/" for folder in ("worker", "protocol", "program", "schedule", "spec")),
    *(f"planner/{name}.py" for name in ("__init__", "__main__", "compat", "errors", "patches")),
    *("planner/cli/worker.py", "planner/hosts/agent.py"),
)
_DICTS = ("builtins.dict", "collections.defaultdict", "collections.OrderedDict")
_INSTEAD = {
    **{f"{cls}.{name}": "`{**a, **b}` or `update`" for cls in _DICTS for name in ("__or__", "__ror__", "__ior__")},
    **{f"builtins.{cls}.{name}": "a slice" for cls in ("str", "bytes") for name in ("removeprefix", "removesuffix")},
    "builtins.int.bit_count": "`bin`",
    "collections.Counter.total": "`sum`",
    "pathlib.Path.is_relative_to": "`parents`",
    "functools.cache": "`functools.lru_cache(maxsize=None)`",
    "itertools.pairwise": "`planner.compat.pairwise`",
    "math.lcm": "`math.gcd`",
}
_LATER_KEYWORDS = {"builtins.zip": "strict", **{f"_bisect.bisect_{side}": "key" for side in ("left", "right")}}


class Python38(Plugin):
    def get_function_hook(self, fullname):
        def check(call):
            keyword = _LATER_KEYWORDS.get(fullname)
            held = any(part in Path(call.api.path).as_posix() for part in _HELD)
            if held and (keyword is None or any(keyword in names for names in call.arg_names)):
                instead = "`planner.compat`, or no keyword" if keyword else _INSTEAD[fullname]
                call.api.fail(f"A worker's Python 3.8 lacks this use of {fullname}. Use {instead}.", call.context)
            return call.default_return_type

        return check if fullname in _INSTEAD or fullname in _LATER_KEYWORDS else None

    get_method_hook = get_function_hook


def plugin(_version):
    return Python38
