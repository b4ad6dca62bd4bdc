"""A site's first process. It stops the site when its standard input closes."""

import importlib
import json
import os
import sys

from ..program import end_with_input
from . import Site

if __name__ == "__main__":
    end_with_input()
    site = Site(*json.loads(sys.argv[1]))
    os.environ["HF_HUB_OFFLINE"] = "1"  # the benchmark has fetched the model
    importlib.import_module(f".{site.server}", __package__).run(site)
