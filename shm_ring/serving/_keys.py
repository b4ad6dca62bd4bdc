"""The keys of state dicts, which wrappers such as `torch.compile` and DDP lengthen."""

from collections.abc import Iterable

_WRAPPERS = {"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def match_keys(sent: Iterable[object], own: Iterable[str]) -> dict[object, str]:
    """Return the model's key for each sent one that it has, as it is or but for wrappers."""
    sent, own = list(sent), set(own)
    matched: dict[object, str] = {key: str(key) for key in sent if key in own}
    if len(matched) < len(sent):
        candidates: dict[str, list[str]] = {}
        for key in own - matched.keys():
            candidates.setdefault(unwrapped(key), []).append(key)
        for each in sent:
            if each not in matched and len(found := candidates.get(unwrapped(str(each)), [])) == 1:
                matched[each] = found.pop()
    return matched


def some(keys: Iterable[object]) -> str:
    keys = list(keys)
    return ", ".join(map(repr, keys[:4])) + (" and more" if len(keys) > 4 else "")
