"""The public names with their signatures, as data. Run it to print them as JSON."""

import importlib
import inspect
import json

MODULES = ("", ".init", ".rules", ".torch", ".tensorflow", ".tensorflow.v1")


def arguments(function):
    """Name, kind and default of each argument. A default is "" if there is none."""
    found = inspect.signature(function).parameters.values()
    return [
        [a.name, a.kind.name, "" if a.default is a.empty else repr(a.default)]
        for a in found
        if a.name not in ("self", "cls")
    ]


def members(cls):
    """What gradpipe's own classes in the hierarchy define. A property is None."""
    found = {}
    for base in reversed(cls.__mro__):
        for name in vars(base) if base.__module__.startswith("gradpipe") else ():
            if name.startswith("_") and name not in ("__init__", "__len__", "__contains__"):
                continue
            value = getattr(cls, name)
            found[name] = arguments(value) if inspect.isroutine(value) else None
    return found


def describe():
    api = {}
    for suffix in MODULES:
        module = importlib.import_module("gradpipe" + suffix)
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            api[path] = arguments(value) if inspect.isroutine(value) else None
            if inspect.isclass(value):
                api |= {f"{path}.{key}": found for key, found in members(value).items()}
    for made_by_gradpipe in ("Gradients", "Context", "Health"):
        del api[f"gradpipe.{made_by_gradpipe}.__init__"]
    return api


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in describe().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
