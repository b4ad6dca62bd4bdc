"""One module for each way to put the same model behind HTTP. Its `run(site)` serves until SIGTERM.

Each takes `{"text": ...}` by POST, and answers with the text's vector as a JSON list.
"""

from typing import NamedTuple

HOST = "127.0.0.1"
PATH = "/embed"


class Site(NamedTuple):
    server: str  # a module here
    port: int = 0
    # The rest are for the peers. shm_ring has its defaults.
    copies: int = 1  # of the model, which divide the cores among them
    max_batch: int = 1
    max_wait_ms: int = 0
