"""What users' programs rely on, as plain values: `python -m tests.releases.interface > tests/releases/VERSION.json`."""

import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path

import typer
from ruamel.yaml import YAML

from mixtune.cli.app import app
from mixtune.client import Client
from mixtune.spec import JobSpec
from tests.service.site import Site


def interface(http):
    """Each kind is a list of names that a later release may only add to."""
    schema = JobSpec.model_json_schema()
    paths = http.get("/openapi.json").json()["paths"]
    modules = map(importlib.import_module, ("mixtune.spec", "mixtune.client", "mixtune.errors"))
    return {
        "spec keys": sorted(set(_keys(schema, "", schema["$defs"]))),
        "commands": list(_commands(typer.main.get_command(app), "mixtune")),
        "imports": [f"{one.__name__}.{name}" for one in modules for name in one.__all__ if hasattr(one, name)],
        "client": [
            f"{name} {place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else '*'} {parameter.name}"
            for name, method in inspect.getmembers(Client, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
            for place, parameter in enumerate(inspect.signature(method).parameters.values())
        ],
        "routes": [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods],
    }


def _keys(schema, key, definitions):
    """Each key with each type and each word that it takes."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for choice in schema.get("enum") or filter(None, [schema.get("const") or schema.get("type")]):
        yield f"{key}: {choice}"
    for name, inner in schema.get("properties", {}).items():
        yield from _keys(inner, f"{key}.{name}".lstrip("."), definitions)
    for inner in schema.get("anyOf", []):
        yield from _keys(inner, key, definitions)
    if "items" in schema:
        yield from _keys(schema["items"], f"{key}[]", definitions)


def _commands(command, name):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def documented_specs():
    pages = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    texts = [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    texts += [file.read_text() for file in sorted(Path("examples").glob("*.yaml"))]
    specs = map(YAML(typ="safe").load, texts)
    return [spec for spec in specs if isinstance(spec, dict) and spec.keys() <= JobSpec.model_fields.keys()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Site(Path(home)).http() as client:
        print(json.dumps({"interface": interface(client), "specs": documented_specs()}, indent=1))
