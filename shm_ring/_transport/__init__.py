"""Segments and the handles to them: rings and channels."""
