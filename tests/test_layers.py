"""Each layer uses only those before it, and the public names are the ones promised."""

import ast
import graphlib
import re

import shm_ring

from support import ROOT, python, run

C_LAYERS = ["include", "system", "segment", "sync", "ring channel queue latest", "api.c", "python"]
BINDING_LAYERS = ["segment records objects", "endpoint", "ring channel queue latest"]
PYTHON_LAYERS = [
    "_errors _sources",
    "_core",
    "_checks _process _turns",
    "_records",
    "_objects",
    "_transport",
    "capi _queue",
    "_pool serving vector",
    "sb3 sharing",
    "__init__",
    "bench",
    "cli",
    "__main__",
]
SERVING_LAYERS = [
    "__init__ _config _keys _nested _objects _snapshot _store",
    "backends checking",
    "batcher",
    "owner",
]
PUBLIC = """
    Args Batch Batcher Channel Client Closed Consumer Empty Error Full JoinableQueue Latest Misuse
    NoSeat PeerDied Pending Pool ProcessPoolExecutor Producer Queue Ragged RemoteError Ring
    SegmentError Server SpecError Timeout WorkerDied attach_model collate connect get_context
    get_include get_sources serve share stats
"""


def assert_layered(uses, layers, root):
    """`uses` maps each file to the paths that it uses. Parts of one layer do not use each other."""
    depth = {part: i for i, layer in enumerate(layers) for part in layer.split()}

    def part(path):
        return path.relative_to(root).parts[0].removesuffix(".py")

    for file, used in uses.items():
        for path in used:
            if file.is_relative_to(root) and path.is_relative_to(root) and part(file) != part(path):
                is_shared = layers is SERVING_LAYERS and depth[part(path)] == 0
                assert is_shared or depth[part(path)] < depth[part(file)], f"{file} uses {path}"


def test_the_c_layers():
    uses = {
        file: {
            (file.parent / name).resolve()
            for name in re.findall(r'#include "(.*)"', file.read_text())
        }
        for file in (ROOT / "csrc").rglob("*.[ch]")
    }
    assert len(uses) > 40
    assert_layered(uses, C_LAYERS, ROOT / "csrc")
    graphlib.TopologicalSorter(uses).prepare()
    binding = ROOT / "csrc" / "python"
    in_folders = {
        file: {path for path in used if path.parent != binding}
        for file, used in uses.items()
        if file.parent != binding
    }
    assert_layered(in_folders, BINDING_LAYERS, binding)


def without_comments(file):
    return re.sub(r'/\*.*?\*/|"(?:\\.|[^"\\])*"', "", file.read_text(), flags=re.DOTALL)


C_FUNCTION = re.compile(
    r"^(?P<kind>\w[^;{}=\n(]*?)\b(?P<name>\w+)\([^;{}]*\)\s*\{(?:.*\}$|\n(?s:.*?)^\})", re.M
)


def c_calls():
    """Map each C file to the others whose functions it names.

    An inline function belongs to its header's C file. If there is none, it is part of each caller.
    """
    texts = {file: without_comments(file) for file in (ROOT / "csrc").rglob("*.[ch]")}
    code = {file: text for file, text in texts.items() if file.suffix == ".c"}
    homes, inline = {}, {}
    for file, text in texts.items():
        own = file.with_suffix(".c")
        for function in C_FUNCTION.finditer(text):
            if own not in code:
                inline[function["name"]] = function[0]
            elif file != own:
                homes[function["name"]] = own
                code[own] += function[0] + "\n"
            elif "static" not in function["kind"]:
                homes[function["name"]] = own

    def names_in(text, found):
        for name in set(re.findall(r"(?<![.>\w])\w+", text)) - found:
            found.add(name)
            names_in(inline.get(name, ""), found)
        return found

    calls = {}
    for file, text in code.items():
        defined = {function["name"] for function in C_FUNCTION.finditer(text)}
        calls[file] = {homes[name] for name in names_in(text, set()) - defined if name in homes}
    return calls


def test_no_c_files_call_each_other_in_a_circle():
    calls, channel = c_calls(), ROOT / "csrc" / "channel"
    assert channel / "intake.c" in calls[channel / "batcher.c"]
    graphlib.TopologicalSorter(calls).prepare()


def imports(file, nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                path = base / name.name if base.is_dir() else base
                if path.name == "_core" or path.is_dir() or path.with_suffix(".py").exists():
                    yield path if path.name == "_core" or path.is_dir() else path.with_suffix(".py")


def test_the_python_layers():
    trees = {file: ast.parse(file.read_text()) for file in (ROOT / "shm_ring").rglob("*.py")}
    uses = {file: set(imports(file, ast.walk(tree))) for file, tree in trees.items()}
    assert sum(map(len, uses.values())) > 100
    assert_layered(uses, PYTHON_LAYERS, ROOT / "shm_ring")
    assert_layered(uses, SERVING_LAYERS, ROOT / "shm_ring" / "serving")
    at_import = {file: set(imports(file, tree.body)) for file, tree in trees.items()}
    graphlib.TopologicalSorter(at_import).prepare()


def test_the_public_names():
    assert sorted(shm_ring.__all__) == PUBLIC.split()
    shown = {name for name in dir(shm_ring) if not name.startswith("_")}
    assert shown - {"bench", "capi", "cli", "sb3", "serving", "sharing", "vector"} == set(
        PUBLIC.split()
    )
    assert [name for name in dir(shm_ring.Server) if not name.startswith("_")] == [
        *("client", "close", "name", "pids", "stats", "update", "wait")
    ]


def test_importing_it_imports_nothing_heavy():
    script = """
        import sys
        from shm_ring import *
        print(*{"torch", "gymnasium", "asyncio"} & set(sys.modules))
    """
    assert run(python(script)).stdout == "\n"
