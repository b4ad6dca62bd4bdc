"""Batched inference. Its public names are `shm_ring.serve` and `shm_ring.Server`.

`owner` starts and watches the batchers, `batcher` is their loop, and `backends` runs the model.
Only the last imports torch, and only when it is asked for.
"""
