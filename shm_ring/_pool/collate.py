"""`collate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def collate(batch: Sequence[Any]) -> Any:
    """`default_collate`, for a `DataLoader` whose `multiprocessing_context` is `get_context()`.

    >>> collate([(np.zeros(2), 0), (np.ones(2), 1)])[1]
    tensor([0, 1])

    torch's moves each batch to a new file in /dev/shm. This gives the same batches, and leaves them
    in ordinary memory, from where a `Queue` copies them much faster.
    """
    import torch
    from torch.utils.data._utils import collate as standard  # torch's manual names this module

    usual = standard.default_collate_fn_map

    def stack_tensors(tensors: Any, *, collate_fn_map: Any) -> Any:
        if tensors[0].is_nested or tensors[0].layout != torch.strided:
            return standard.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
        return torch.stack(tensors)

    def stack_arrays(arrays: Any, *, collate_fn_map: Any) -> Any:
        dtype, shape = arrays[0].dtype, arrays[0].shape
        are_alike = all(
            type(each) is np.ndarray and each.dtype == dtype and each.shape == shape
            for each in arrays
        )
        if are_alike and dtype.kind in "biufc":
            return torch.from_numpy(np.array(arrays, order="C"))
        return standard.collate_numpy_array_fn(arrays, collate_fn_map=collate_fn_map)

    # What the user has registered in place of torch's own functions stays.
    faster = {
        standard.collate_tensor_fn: stack_tensors,
        standard.collate_numpy_array_fn: stack_arrays,
    }
    functions: Any = {kind: faster.get(function, function) for kind, function in usual.items()}
    return standard.collate(batch, collate_fn_map=functions)
