"""docs/settings.md gives every key and default of conf/, and every value that the spec accepts."""

import typing

import pytest
from omegaconf import OmegaConf
from pydantic import BaseModel

from runner.config.tune_request import Goal
from runner.spec import GROUPS, Spec
from tests.docs.pages import ROOT, nodes, parsed, text_of

# These keys say what an option is. They are not meant to be set on the command line.
DESCRIPTIVE_KEYS = {"_target_", "task", "download", "names"}


def rows_under(heading):
    """The cells of each row, in the tables whose first column has this heading."""
    tables = [nodes(table, "tr") for table in nodes(parsed(ROOT / "docs/settings.md"), "table")]
    return [row.children for head, *rows in tables if text_of(head[0]) == heading for row in rows]


def code_in(cell):
    return [node.content for node in nodes(cell, "code_inline")]


def read_settings(words):
    return dotted(OmegaConf.to_container(OmegaConf.from_dotlist(words)))


def read_conf(file):
    return OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / file), resolve=True)


def dotted(nested, prefix=""):
    flat = {}
    for key, value in nested.items():
        is_section = value and isinstance(value, dict)
        flat |= dotted(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def spec_fields(model=Spec, prefix=""):
    """Each key of the spec with its type. A group counts as one key."""
    for name, field in model.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        if is_section and name not in GROUPS:
            yield from spec_fields(field.annotation, f"{name}.")
        else:
            yield f"{prefix}{name}", field.annotation


def choices(annotation):
    """The words among a type's `Literal` values."""
    if typing.get_origin(annotation) is typing.Literal:
        return {value for value in typing.get_args(annotation) if isinstance(value, str)}
    return {choice for part in typing.get_args(annotation) for choice in choices(part)}


def test_the_page_has_every_key_once_with_its_default():
    config = OmegaConf.load(ROOT / "conf/config.yaml")
    del config["hydra"]
    config = OmegaConf.to_container(config, resolve=True)
    chosen = [entry for entry in config.pop("defaults") if isinstance(entry, dict)]
    defaults = {group: option for entry in chosen for group, option in entry.items() if group in GROUPS}
    defaults |= dotted(config) | dotted(read_conf("common.yaml")) | Goal().model_dump()
    rows = rows_under("Key")
    documented = {text_of(key): read_settings([f"x={text_of(value)}"])["x"] for key, value, *_ in rows}
    assert documented == defaults
    assert len(rows) == len(documented)


def test_the_page_has_every_key_and_choice_of_the_spec():
    written = {text_of(row[0]): {word for cell in row for word in code_in(cell)} for row in rows_under("Key")}
    fields = dict(spec_fields())
    assert "offload.dir" in fields
    assert fields.keys() - written.keys() == set()
    assert choices(fields["precision"]) >= {"fp32", "bf16"}
    assert {f"{key}={word}" for key, kind in fields.items() for word in choices(kind) - written[key]} == set()


@pytest.mark.parametrize("group", GROUPS)
def test_the_page_has_every_option_with_its_keys_and_defaults(group):
    common = read_conf("common.yaml").get(group, {})
    options = {
        file.stem: {
            key: value
            for key, value in read_conf(file).items()
            if key not in DESCRIPTIVE_KEYS and (key, value) not in common.items()
        }
        for file in (ROOT / "conf" / group).glob("*.yaml")
    }
    documented = {text_of(name): read_settings(code_in(keys)) for name, _, keys in rows_under(f"{group}=")}
    assert documented == options
