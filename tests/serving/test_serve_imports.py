"""A batcher gets the model's code right, wherever that code came from."""

import sys
import textwrap

from support import run

SERVICE = """
    import os

    import numpy as np

    import shm_ring

    with open("imports", "a") as log:
        print(os.getpid(), file=log)

    def double(x):
        return 2 * x

    def triple(x):
        return 3 * x

    def start(model):
        return shm_ring.serve(model, example=0, backend="numpy").client()

    double = start(double)
"""


def run_with(folder, files, script):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))
    return run([sys.executable, "-c", textwrap.dedent(script)], cwd=folder).stdout.split()


def test_no_batcher_imports_a_module_that_serves_at_its_top_level(tmp_path):
    files = {
        "app/__init__.py": "from . import service",
        "app/service.py": SERVICE,
        "app/models.py": "def square(x): return x * x",
    }
    script = """
        from app import models, service
        print(service.double(5), service.start(service.triple)(5), service.start(models.square)(5))
    """
    assert run_with(tmp_path, files, script) == ["10", "15", "25"]
    assert len((tmp_path / "imports").read_text().split()) == 1


def test_a_hook_that_a_library_made_uses_that_librarys_globals(tmp_path):
    library = """
        import contextvars

        scale = contextvars.ContextVar("scale")

        def make_hook(offset):
            def hook(x, again=True):
                return hook(x, False) if again else x * scale.get() + offset
            return hook

        class Model:
            def __call__(self, x):
                scale.set(10)
                return self.hook(x)
    """
    script = """
        import sys
        sys.path.append("site-packages")
        import hooks, shm_ring

        model = hooks.Model()
        model.hook = hooks.make_hook(1)
        with shm_ring.serve(model, example=0, backend="numpy") as server:
            print(server.client()(4))
    """
    assert run_with(tmp_path, {"site-packages/hooks.py": library}, script) == ["41"]
