"""The manual's links, and the way in which the tutorials' test reads a page."""

import re
import subprocess

import pytest

from tests.support.manual import DOCS, FENCED, ROOT, Step, shows, steps_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
LINK = re.compile(r"\]\((?!https?://)([^)\s]+)\)")
PAGE_IN_TEXT = re.compile(r"(?<![\w/.-])docs/[\w/.-]*\w(?:#[\w-]+)?")
SOURCE_IN_PAGE = re.compile(r"`((?:libs|services|tests|deploy|schemas)/[\w/.-]*)`")
# The reader creates these.
EXAMPLES = ("services/sandfleet/pool_limiter", "services/sandfleet/reflector/kinds/limit_range.py")


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(link, page) for page in PAGES for link in LINK.findall(prose(page))]
    assert len(links) > 100
    assert [(link, page.name) for link, page in links if not resolves(link, page)] == []


def test_every_page_is_in_the_index():
    index = DOCS / "README.md"
    listed = {DOCS / link for link in LINK.findall(prose(index))}
    assert set(DOCS.rglob("*.md")) - listed == {index}


def test_every_page_that_the_source_names_exists():
    search = ["git", "grep", "-Ih", "docs/", "--", ":!*.md"]
    text = subprocess.run(search, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    named = set(PAGE_IN_TEXT.findall(text))
    assert named
    assert [path for path in named if not resolves(path, ROOT / "README.md")] == []


def test_every_source_file_that_a_page_names_exists():
    named = {path for page in PAGES for path in SOURCE_IN_PAGE.findall(prose(page))}
    assert [path for path in named if not (path.startswith(EXAMPLES) or (ROOT / path).exists())] == []


def test_a_tutorials_blocks_become_steps():
    page = "Save this as `a.py`:\n\n```python\npass\n```\n\n```sh\nls\n```\n\n```text\na.py\n```\n"
    assert steps_of(page) == [Step("printf %s 'pass\n' > a.py"), Step("ls\n", "a.py\n")]
    with pytest.raises(AssertionError, match="where to save"):
        steps_of("```python\npass\n```\n")


@pytest.mark.parametrize(
    ("shown", "expected"),
    [("id ...\nstate running", True), ("state running\nid ...", False), ("state run", False), ("", True)],
)
def test_shown_lines_must_come_whole_and_in_order(shown, expected):
    assert shows("id     x7\npool   base\nstate  running\n", shown) is expected
