"""How Python objects travel between processes. Records of a fixed layout are in `_records`."""
