"""Each public name has a docstring, for `help()` and for an editor, and its examples are true."""

import ast
import doctest
import inspect
import re
import sys

import pytest

import shm_ring

from support import ROOT

pytest.importorskip("stable_baselines3")  # which brings torch and Gymnasium

MODULES = [shm_ring, shm_ring.vector, shm_ring.sb3]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
WITH_EXAMPLES = """
    Args Channel Client Consumer JoinableQueue Latest Pool ProcessPoolExecutor Producer Queue Ragged
    Ring Server VecEnv VectorEnv collate get_context make_vec serve share
""".split()  # noqa: SIM905


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_names_all_that_it_exports(module):
    assert set(module.__all__) <= set(re.findall(r"`(\w+)`", module.__doc__))


def own_members(kind):
    """Yield the public methods and properties that this package defines, with their classes."""
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        if name.startswith("_") or not owner.__module__.startswith("shm_ring"):
            continue
        member = getattr(kind, name)
        is_property = isinstance(member, property) or inspect.isgetsetdescriptor(member)
        if is_property or inspect.isroutine(member):
            yield owner, name, member


def documented_in_the_stub():
    """An editor reads the C types' docstrings from there."""
    stub = ast.parse((ROOT / "shm_ring" / "_core.pyi").read_text())
    return {
        (kind.name, member.name)
        for kind in stub.body
        if isinstance(kind, ast.ClassDef)
        for member in kind.body
        if isinstance(member, ast.FunctionDef) and ast.get_docstring(member)
    }


def test_each_name_and_member_has_a_docstring():
    in_stub = documented_in_the_stub()
    for name, public in PUBLIC.items():
        assert public.__doc__, name
        for owner, key, member in own_members(public) if isinstance(public, type) else ():
            assert member.__doc__, f"{name}.{key}"
            if owner.__module__ == "shm_ring._core":
                assert (owner.__name__, key) in in_stub


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name):
    public = PUBLIC[name]
    names = vars(sys.modules[public.__module__]) | {name: public}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed
