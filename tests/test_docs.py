"""The README and the manual: code blocks, links, equations, and coverage of the public API."""

import inspect
import re
from pathlib import Path

import pytest

import sb3_rvs
from sb3_rvs.algorithms.registry import ALL_ALGORITHMS

ROOT = Path(__file__).parents[1]
PAGE_TEXTS = {page: page.read_text(encoding="utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
CODE_BLOCKS = {
    str(page.relative_to(ROOT)): blocks
    for page, text in sorted(PAGE_TEXTS.items())
    if (blocks := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


def remove_code(text):
    return re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)


def get_anchors(text):
    """Return the anchors that GitHub generates for the headings in ``text``."""
    headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", CODE_BLOCKS)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    """A page's blocks run as one program, with step counts such as 20_000 reduced to 10."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page}
    exec(re.sub(r"\d+_000", "10", "\n".join(CODE_BLOCKS[page])), namespace)
    assert namespace["model"].num_timesteps > 0 if "model" in namespace else namespace["data"].n_episodes > 0


def test_relative_links_resolve_on_github():
    for page, text in PAGE_TEXTS.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in get_anchors(PAGE_TEXTS[target]), (page.name, path, anchor)


def test_equations_contain_no_markdown_syntax():
    r"""GitHub parses escapes, emphasis and HTML before math. Write \lVert, \ast and \lt, and L_Q rather than {L}_Q."""
    for page, text in PAGE_TEXTS.items():
        for equation in re.findall(r"\$\$.*?\$\$|\$[^$\n]+\$", remove_code(text), re.DOTALL):
            assert not re.search(r"\\[^A-Za-z ]|[*<>|]|\W_", equation), (page.name, equation)


def test_api_reference_lists_every_public_name():
    documented_paths = set(re.findall(r"^::: (\S+)", PAGE_TEXTS[ROOT / "docs/api.md"], re.MULTILINE))
    expected_paths = {f"{getattr(sb3_rvs, name).__module__}.{name}" for name in sb3_rvs.__all__}
    assert expected_paths - documented_paths == set()


@pytest.mark.parametrize("zoo_name", ALL_ALGORITHMS)
def test_algorithm_has_a_page_with_its_loss(zoo_name):
    table_row = f"| `{ALL_ALGORITHMS[zoo_name].__name__}` | `{zoo_name}` |"
    texts = [text for page, text in PAGE_TEXTS.items() if page.parent.name == "algorithms" and table_row in text]
    assert texts, f"No page in docs/algorithms has the table row {table_row}"
    assert "\n$$\n" in texts[0], f"The page of {zoo_name} has no display equation"


@pytest.mark.parametrize("name", sorted(set(sb3_rvs.__all__) - {"DivergenceError"}))
def test_public_signatures_can_be_inspected(name):
    """``inspect.signature`` evaluates annotations, and fails on a name that only a type checker imports."""
    assert inspect.signature(getattr(sb3_rvs, name)).parameters


@pytest.mark.parametrize("algorithm", ALL_ALGORITHMS.values())
def test_algorithm_signature_starts_with_policy_env_and_dataset(algorithm):
    assert list(inspect.signature(algorithm).parameters)[:3] == ["policy", "env", "dataset"]
