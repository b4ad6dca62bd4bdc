"""Batched inference with torch. Its public names are `shm_ring.serve` and `shm_ring.Server`.

Actors load `owner._server` to unpickle a `Server`, so neither it nor this file imports torch.
"""
