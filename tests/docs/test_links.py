"""Every link in the Markdown files resolves, and so does every page of the manual that a file names."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
LISTED = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
FILES = [path for name in LISTED.split("\0") if (path := ROOT / name).is_file()]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def exists(start, target):
    path, _, anchor = target.partition("#")
    found = start.parent / path if path else start
    return found.exists() and (not anchor or anchor in anchors(found))


def test_every_link_and_anchor_resolves():
    found = [(page, target) for page in FILES if page.suffix == ".md" for target in links(page)]
    assert len(found) > 50
    broken = [f"{page.relative_to(ROOT)}: {target}" for page, target in found if not exists(page, target)]
    assert not broken, "\n".join(broken)


def test_every_page_that_a_file_names_exists():
    name = re.compile(r"(?<![\w/])docs/[\w/-]+\.\w+(?:#[\w-]+)?")
    found = [(file, each) for file in FILES for each in name.findall(file.read_text(errors="ignore"))]
    assert len(found) > 50
    top = ROOT / "README.md"
    missing = [f"{file.relative_to(ROOT)}: {each}" for file, each in found if not exists(top, each)]
    assert not missing, "\n".join(missing)


def test_the_readme_leads_to_every_page():
    listed = {ROOT / target.partition("#")[0] for target in links(ROOT / "README.md")}
    assert set((ROOT / "docs").rglob("*.md")) - listed == set()
