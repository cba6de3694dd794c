import random

import pytest

import qtool
from qtool.common.patterns import PatternSet, matches
from qtool.schema.recipe import read_recipe, shipped_recipes

CLEAN = "scheme:\n  type: int8\nskip: [lm_head]\n"


def recipe_from(content, tmp_path):
    (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_are_listed_and_printed(name, command, tmp_path):
    recipe = recipe_from(command("recipes", name.upper()).out, tmp_path)
    assert recipe.description
    assert recipe.description in command("recipes").out


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("int8", "INT8"),
        CLEAN.replace("[lm_head]", "lm_head"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(saved, tmp_path):
    assert recipe_from(saved, tmp_path) == recipe_from(CLEAN, tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("scheme: {type: int4, groupsize: 64}", "'scheme.groupsize' is not a known key. Did you mean 'group_size'"),
        ("scheme: {type: int7}", "'scheme.type'.*'int4'"),
        ("scheme: {type: fp8, symmetric: true}", "integer types"),
        ("scheme: {type: int4, group_size: 0}", "group_size"),
        (CLEAN + "skip: [mlp]", "line 4: 'skip' is given twice"),
        (CLEAN + "version: 99", "upgrade"),
        (CLEAN + "max_kl: .nan", "finite"),
        ("scheme:\n\ttype: int4", "line 2"),
        ("", "no `key: value`"),
        ("a: " + "[" * 2000, "nests deeper than the limit of 32"),
        ("a: &a [*a]", "limit of 200,000 values"),
        ("k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40)), "limit of 200,000"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_recipe_names_its_fault(content, message, tmp_path):
    with pytest.raises(qtool.InputError, match=message):
        recipe_from(content, tmp_path)


def test_patterns_match_whole_name_parts():
    name = "model.layers.10.mlp.gate_proj"
    assert all(
        matches(pattern, name) for pattern in ("layers.10", "mlp", "*_proj", "layers.*.mlp", "layers.1[01]", name)
    )
    assert not any(matches(pattern, name) for pattern in ("layers.1", "gate", "proj", "layers.mlp"))


@pytest.mark.parametrize("seed", range(5))
def test_a_set_of_patterns_finds_what_each_would_alone(seed):
    draw, parts = random.Random(seed), ["a", "b", "1", "10", "ab"]

    def dotted(choices, most):
        return ".".join(draw.choices(choices, k=draw.randint(1, most)))

    patterns = [dotted([*parts, "*", "a*", "?", "[ab]"], 3) for _ in range(40)]
    for name in (dotted(parts, 6) for _ in range(200)):
        assert set(PatternSet(patterns).matching(name)) == {each for each in patterns if matches(each, name)}
