"""`share`: a module in shared memory, whose calls in other processes are batched together.

A stand-in runs a call of a new shape itself, and `tracing` writes down the torch functions that it
calls and the Python state that it reads. If those functions keep the rows of a batch apart, they go
to the batcher as a plan. From then on such a call sends only its tensors, for as long as that state
is unchanged. So the batcher runs none of the user's code. docs/design.md has the reasons.

    _share                              the public functions
    _owner, _service, _names, _mirror   the process that calls `share`
    _marks, _link, _status              how a module is known to be shared, wherever it goes
    _stand_in, _request, _allowance     a call in an actor
    _planner, _verify, _plan            from one traced call to a batch of them
    batcher                             the side that runs the plans
"""
