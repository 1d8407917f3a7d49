import json

import pytest

from mixtune.errors import UserError
from mixtune.spec import JobSpec, parse_spec
from mixtune.spec.document import parse_document
from mixtune.spec.job import stored_spec
from mixtune.spec.limits import LARGEST
from mixtune.spec.load import spec_from_bytes

LEAST = "model: org/model\nsources:\n  - {name: client, path: client.jsonl}\n"
SETTINGS = {"model": "m", "sources": [{"name": "a", "path": "a"}]}


def load(text, *overrides, name="job.yaml", **options):
    return spec_from_bytes(text.encode(), f"/specs/{name}", overrides, **options)


def unbounded_numbers(schema, key, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if schema.get("type") in ("integer", "number") and not {"maximum", "exclusiveMaximum", "le", "lt"} & schema.keys():
        yield key
    for name, inner in schema.get("properties", {}).items():
        yield from unbounded_numbers(inner, f"{key}.{name}".lstrip("."), definitions)
    for inner in [*schema.get("anyOf", []), *schema.get("prefixItems", []), schema.get("additionalProperties")]:
        if isinstance(inner, dict):
            yield from unbounded_numbers(inner, key, definitions)
    if "items" in schema:
        yield from unbounded_numbers(schema["items"], f"{key}[]", definitions)


def test_every_number_of_the_spec_has_an_upper_bound():
    schema = JobSpec.model_json_schema()
    unbounded = set(unbounded_numbers(schema, "", schema["$defs"]))
    assert "compute.workers" in unbounded
    assert unbounded <= LARGEST.keys()


@pytest.mark.parametrize(
    ("setting", "param", "words"),
    [
        ("compute: {workers: 1e12}", "compute.workers", "at most 16,384, not 1,000,000,000,000"),
        ("compute: {workers: [1, 20000]}", "compute.workers", "at most 16,384"),
        ("train: {batch_tokens: 1e12}", "train.batch_tokens", "at most 67,108,864"),
        ("train: {learning_rate: 2e4}", "train.learning_rate", "at most 1, not 20,000"),
        ("train: {steps: 1e300}", "train.steps", "too large"),
        ("mix: {schedule: [{at: 0, weights: {client: 1e308}}]}", "mix.schedule[0].weights", "at most"),
        ("seed: " + "9" * 6000, "seed", "more than 40 digits"),
        ("seed: 0x" + "f" * 6000, "seed", "more than 40 digits"),
        (f"train: {{steps: '{'9' * 4000}'}}", "train.steps", "at most"),
        ("name: 2024-01-31", "name", "Put it in quotes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_number_out_of_range_is_refused_under_its_key(setting, param, words):
    with pytest.raises(UserError, match=words) as refusal:
        load(LEAST + setting)
    assert refusal.value.param == param
    assert len(refusal.value.message) < 200


def test_each_wrong_setting_is_an_error_of_its_own():
    for train in ({"steps": "many", "eps": "little"}, {"steps": 10**10, "eps": 2}):
        with pytest.raises(UserError) as refusal:
            parse_spec(SETTINGS | {"train": train})
        assert [(part.param, part.message.split()[0]) for part in refusal.value.parts] == [
            ("train.steps", "train.steps"),
            ("train.eps", "train.eps"),
        ]


NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
NESTED_MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1},' * 9}]}}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "yaml", "words"),
    [
        (NESTED_ALIASES, True, "alias written out"),
        (NESTED_MERGES, True, "alias written out"),
        (f"a: &a {'x' * 2000}\nb: [{'*a,' * 600}]", True, "alias written out"),
        ("a: &a [*a]", True, "inside itself"),
        ("a: !!python/object:os.system {}", True, "line 1"),
        ("a: !!bool perhaps", True, "not valid YAML"),
        ("%YAML 1.9\n---\na: 1", True, "not valid YAML"),
        ("{[1]: 2}", True, "not text"),
        ("[" * 40 + "]" * 40, False, "32 levels"),
        ("[" * 100_000, False, "32 levels"),
        (json.dumps([0] * 25_000), False, "25,000 values"),
        (" " * (1 << 20) + "1", False, "1,024 KiB"),
        ('{"seed": ' + "9" * 6000 + "}", False, "seed has more than 40 digits"),
        ('{"a": 1, "a": 2}', False, "given twice"),
        ('{"a": "\\ud800"}', False, "surrogate"),
        ("```yaml\na: 1\n```", True, "Markdown fence"),
        ('{"a": 1,\n}', False, "comma"),
        ("// a job\n{}", False, "no comments"),
        ('{"a": NaN}', False, "finite"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_document_that_is_malformed_or_past_a_limit_is_refused(text, yaml, words):
    with pytest.raises(UserError, match=words):
        parse_document(text.encode(), yaml=yaml)


def test_aliases_share_settings_and_each_copy_changes_alone():
    text = "model: m\nsources:\n- &a {name: a, path: a, columns: &c {text: body}}\n- {<<: *a, name: b, columns: *c}\n"
    first, second = load(text, "sources.b.columns.text=words").sources
    assert (first.columns.text, second.columns.text, second.path) == ("body", "words", "/specs/a")


def test_the_most_sources_load_with_every_default_written_and_one_more_is_refused():
    sources = [{"name": f"s{n}", "path": "a"} for n in range(501)]
    most = parse_spec(SETTINGS | {"sources": sources[:500]})
    assert len(load(most.model_dump_json(), name="spec.json").sources) == 500
    with pytest.raises(UserError, match="at most 500 entries, not 501"):
        parse_spec(SETTINGS | {"sources": sources})


def test_a_value_that_was_stored_stays_readable_and_goes_on_but_no_new_one_passes():
    stored = stored_spec(SETTINGS | {"train": {"steps": 10**12}})
    assert stored.changed({"compute.workers": 2}).train.steps == 10**12
    assert load(LEAST, "train.steps=1e12", earlier=stored).train.steps == 10**12
    with pytest.raises(UserError, match=r"train\.steps should be at most"):
        stored.changed({"train.steps": 10**13})
