"""The manual's links lead somewhere, and the README agrees with the table that it summarises."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_summarises_the_whole_gpu_table():
    chart = runpy.run_path(str(ROOT / "bench" / "chart.py"))
    cases = chart["read_cases"]((ROOT / "docs" / "performance.md").read_text())
    remedy = "run bench/chart.py, and copy what it prints into the README"
    assert (ROOT / "docs" / "speedup.svg").read_text() == chart["draw"](cases), remedy
    assert chart["summary"](cases) in " ".join(prose(ROOT / "README.md").split()), remedy
