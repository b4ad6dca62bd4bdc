"""Installs the CUDA simulator in a new interpreter, if and when that imports torch."""

import contextlib
import importlib.util
import os
import sys

_for_ever = contextlib.ExitStack()


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or "torch" in sys.modules:
            return None
        place = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec("torch")
        sys.meta_path.insert(place, self)
        import_torch = spec.loader.exec_module

        def exec_module(module):
            import_torch(module)
            sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
            import simulator

            simulator.install(_for_ever, os.environ[simulator.LOG_VARIABLE])

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterTorch())
