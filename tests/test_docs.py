"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import inspect
import re
import sys
from importlib.util import find_spec

import pytest

import shm_ring

from support import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(
        code, id=f"{page.name}-{number}", marks=[] if page.name == "README.md" else pytest.mark.slow
    )
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]


@pytest.mark.parametrize("code", BLOCKS)
def test_code_block_runs_cleanly(code, tmp_path):
    for package in "torch", "gymnasium":
        if f"import {package}" in code and not find_spec(package):
            pytest.skip(f"it needs {package}")
    script = tmp_path / "block.py"
    script.write_text(code)
    assert run([sys.executable, script], cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def in_code(page):
    return " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))


# What the reference calls an instance of each class.
INSTANCES = {
    "Producer": "out",
    "Consumer": "inp",
    "JoinableQueue": "queue",
    "ProcessPoolExecutor": "executor",
    "Args": "",
    "Ragged": "",
}


@pytest.mark.parametrize("name", shm_ring.__all__)
def test_the_reference_has_each_public_name_with_its_members_and_parameters(name):
    code, public = in_code("reference.md"), getattr(shm_ring, name)
    assert re.search(rf"\b{name}\b", code)
    calls = {name: public} if inspect.isfunction(public) else {}
    if isinstance(public, type) and not issubclass(public, Exception):
        for member in (each for each in dir(public) if not each.startswith("_")):
            owner = INSTANCES.get(name, name.lower())
            assert member == "close" or re.search(rf"({name}|{owner})\.{member}\b", code), member
            calls[member] = getattr(public, member)
    for called, function in calls.items():
        if inspect.isfunction(function) or inspect.ismethod(function):
            assert function.__doc__, called
            signature = " ".join(re.findall(rf"\b{called}\(.*?\)", code))
            for key, parameter in inspect.signature(function).parameters.items():
                if parameter.kind is parameter.KEYWORD_ONLY and "(...)" not in signature:
                    where = code if called == "serve" else signature
                    assert re.search(rf"\b{key}\b", where), f"{called}({key}=)"
