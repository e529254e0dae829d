"""All that a program can depend on, one fact to a line.

`released.txt` holds those that the released manual shows. It only ever grows.
"""

import inspect
from importlib import import_module

from lab.cli.commands import app
from lab.ops import OPS
from lab.requests import ARITHMETICS, Request
from lab.requests.comparison import NATIVE_RUNNERS
from lab.ui.site import PAGES, SAVED_RUN

PACKAGES = "ops optim report requests results testing ui"
DOCUMENTED = {"lab.ops.resnet": ["photo", "pretrained_resnet18"]}


def surface():
    modules = ["lab", *(f"lab.{name}" for name in PACKAGES.split())]
    for module, names in ({m: import_module(m).__all__ for m in modules} | DOCUMENTED).items():
        for name in names:
            yield from _object(f"{module}.{name}", getattr(import_module(module), name))
    for name, command in app.commands.items():
        for parameter in command.params:
            flags = (*parameter.opts, *parameter.secondary_opts)
            yield from (f"command {name} {flag}" for flag in flags)
    yield from (f"page /{page.address}" for page in (*PAGES.values(), SAVED_RUN))
    for kind, request in Request.kinds.items():
        yield from (f"request {kind}.{field}" for field in request.model_fields)
        yield from (f"request {kind}?preset={preset}" for preset in request.presets)
    yield from (f"candidate {name}" for name in (*NATIVE_RUNNERS, *ARITHMETICS))
    yield from (f"mistake {m.name}" for op in OPS.values() for m in op.mistakes)


def _object(name, value):
    yield f"name {name}"
    if inspect.isfunction(value):
        yield from _arguments(name, value)
    elif inspect.isclass(value):
        yield from (f"name {name}.{field}" for field in getattr(value, "model_fields", ()))
        for owner in (cls for cls in value.__mro__ if cls.__module__.startswith("lab.")):
            for member, attribute in vars(owner).items():
                if member == "__init__" and inspect.isfunction(attribute):
                    yield from _arguments(name, attribute)
                elif not member.startswith(("_", "model_")):
                    yield from _object(f"{name}.{member}", attribute)


def _arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = f"argument {name}({parameter.name})"
        yield where
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{where} at {position}"
        if parameter.default is not parameter.empty:
            yield f"{where} is optional"
