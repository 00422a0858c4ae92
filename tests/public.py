"""Describes the public names. At a release, add the new ones to the snapshot:

python tests/public.py > tests/stored/public.json
"""

import ast
import inspect
import json
import pkgutil
from importlib import import_module
from pathlib import Path

import bayes_transfer as bt
from bayes_transfer import cli

NBS = Path(bt.__file__).parents[1] / "nbs"
CHAPTERS = "swag prior rescale sgmcmc classification segmentation uncertainty".split()
MADE_BY_FIT = "Classifier Segmenter Tagger Regressor Predictions HeadPrior".split()  # by no user


def _cells(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return [(c["metadata"], "".join(c["source"])) for c in cells if c["cell_type"] == "code"]


def _notebooks():
    return sorted([*NBS.glob("0*.ipynb"), *NBS.glob("guides/*.ipynb")])


def _imported():
    """What the chapters' and guides' own cells import, and use of an imported module."""
    for notebook in _notebooks():
        code = [source for _, source in _cells(notebook) if "#| export" not in source]
        nodes = list(ast.walk(ast.parse("\n".join(code))))
        names = {
            alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bayes_transfer")
            for alias in node.names
        }
        yield from names.values()
        for node in nodes:
            owner = names.get(getattr(getattr(node, "value", None), "id", None))
            if isinstance(node, ast.Attribute) and owner:
                yield f"{owner}.{node.attr}"


def names():
    exported = [f"{m}.{n}" for m in CHAPTERS for n in import_module(f"bayes_transfer.{m}").__all__]
    reached = [*dir(bt), *exported, "classification.Predictions"]
    return sorted({*(f"bayes_transfer.{name}" for name in reached), *_imported()})


def signature(function):
    """Each parameter's name, kind and default."""
    plain = (bool, int, float, str, tuple, type(None))
    return [
        [p.name, p.kind.name, repr(p.default) if isinstance(p.default, plain) else None]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("bayes_transfer")]
    found = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    return sorted(name for name in found if not name.startswith("_"))


def describe(name):
    thing = pkgutil.resolve_name(name)
    if inspect.isfunction(thing):
        return {"()": signature(thing)}
    if not inspect.isclass(thing) or not thing.__module__.startswith("bayes_transfer"):
        return {}
    each = {member: getattr(thing, member, None) for member in members(thing)}
    found = {k: signature(v) if callable(v) else None for k, v in each.items()}
    built = thing.__name__ not in MADE_BY_FIT and not issubclass(thing, Exception)
    return found | ({"()": signature(thing)} if built else {})


def flags():
    commands = cli._parser()._subparsers._group_actions[0].choices
    return {
        name: sorted(flag for a in parser._actions for flag in a.option_strings or [a.dest])
        for name, parser in commands.items()
    }


def parameters():
    return {
        notebook.name: [node.targets[0].id for node in ast.parse(source).body]
        for notebook in _notebooks()
        for metadata, source in _cells(notebook)
        if "parameters" in metadata.get("tags", [])
    }


if __name__ == "__main__":
    parts = {"names": {name: describe(name) for name in names()}}
    parts |= {"flags": flags(), "parameters": parameters()}
    lines = {
        part: ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        for part, entries in parts.items()
    }
    print("{" + ",\n".join(f'"{part}": {{\n{text}\n}}' for part, text in lines.items()) + "}")
