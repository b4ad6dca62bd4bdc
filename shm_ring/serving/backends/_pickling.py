"""The codec for code, under the name that the back ends import."""

from ..._objects.code import ModelPickler as Pickler

__all__ = ["Pickler"]
