"""The model of every site: all-MiniLM-L6-v2, with its tokenizer."""

from collections.abc import Callable
from typing import Any

Embed = Callable[[list[str]], Any]


def load(threads: int | None = None) -> Embed:
    """Return a function from a list of texts to an array of their vectors."""
    import torch
    import transformers

    from ..sentences import MODEL, Encoder

    if threads:
        torch.set_num_threads(threads)
    tokenizer, encoder = transformers.AutoTokenizer.from_pretrained(MODEL), Encoder()

    def embed(texts: list[str]) -> Any:
        ids = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")["input_ids"]
        with torch.inference_mode():
            return encoder(ids).numpy()

    return embed
