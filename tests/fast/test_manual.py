"""The manual leads where it says, and keeps up with the code."""

import re

from tests.support.programs import ROOT
from tests.support.surface import own_variables

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_variable_is_in_the_table():
    table = (ROOT / "docs" / "environment.md").read_text()
    assert [name for name in own_variables() if f"`{name}`" not in table] == []


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([a-z_/]+(?:\.py|\.yaml|/))`", (ROOT / "docs" / "architecture.md").read_text())
    places = (ROOT, *(ROOT / "serve_app" / folder for folder in ("", "gateway", "cluster")))
    assert named and [name for name in named if not any((each / name).exists() for each in places)] == []


def test_each_package_says_where_it_runs_and_what_it_may_import():
    docstrings = {path: path.read_text().split('"""')[1] for path in ROOT.glob("serve_app/*/**/__init__.py")}
    assert [
        str(path)
        for path, text in docstrings.items()
        if not re.search(r"Runs\sin.*May\simport", text, re.DOTALL)
    ] == []
