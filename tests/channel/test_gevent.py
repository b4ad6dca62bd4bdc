"""Under gevent, a wait lets the other greenlets run. Each test has an interpreter of its own."""

import textwrap

import pytest

from support import python, run

pytest.importorskip("gevent")

PATCH = "from gevent import monkey; monkey.patch_all()\n"
IMPORTS = "import gevent, numpy as np, pytest, shm_ring\n"


def run_script(script, patched=True):
    run(python((PATCH if patched else "") + IMPORTS + textwrap.dedent(script)))


@pytest.mark.parametrize("patched", [True, False])
def test_each_wait_ends_by_what_another_greenlet_does(patched):
    script = """
        later = lambda *call: gevent.spawn_later(0.01, *call)
        shm_ring._core.set_sleep_bound(60)  # so that a lost wake is a timeout

        queue = shm_ring.JoinableQueue(1)
        later(queue.put, "first")
        assert queue.get(timeout=20) == "first"
        queue.put("second")
        later(queue.get)
        queue.put("third", timeout=20)
        later(lambda: [queue.task_done() for _ in range(3)])
        queue.join(timeout=20)
        with pytest.raises(shm_ring.Full):
            queue.put("fourth", timeout=0.01)

        with shm_ring.Ring(0, capacity=4) as ring, ring.producer() as out, ring.consumer() as inp:
            writer = gevent.spawn(lambda: [out.put(number, timeout=20) for number in range(50)])
            assert [inp.get(timeout=20) for _ in range(50)] == list(range(50))
            with pytest.raises(shm_ring.Empty):
                inp.get(timeout=0.01)
            with pytest.raises(gevent.Timeout), gevent.Timeout(0.01):
                inp.get()
    """
    run_script(script, patched)


@pytest.mark.parametrize("in_process", [False, True])
def test_greenlets_share_a_client(in_process):
    script = f"""
        def ask(client, number, depth):  # at many depths of the C stack, which a switch moves
            if depth:
                return next(map(ask, [client], [number], [depth - 1]))
            return [int(client(number, timeout=20)), int(client.submit(number).result(timeout=20))]

        options = dict(example=0, backend="numpy", in_process={in_process})
        with shm_ring.serve(np.negative, **options) as server, server.client() as client:
            callers = [gevent.spawn(ask, client, n, n % 5) for n in range(600)]
            gevent.sleep(0)
            gevent.killall(callers[500:])
            assert [caller.get() for caller in callers[:500]] == [[-n, -n] for n in range(500)]
            assert server.stats()["batches"] < 500
    """
    run_script(script)


def test_a_pool_works():
    script = """
        with shm_ring.Pool(2, maxtasksperchild=3, concurrency=2) as pool:
            mapper = gevent.spawn(lambda: list(pool.imap(abs, range(-9, 0))))
            assert pool.apply(abs, (-1,)) == 1 and mapper.get(timeout=20) == list(range(9, 0, -1))
    """
    run_script(script)


def test_a_waiting_call_meets_its_timeout_a_close_and_a_death():
    script = """
        import os, time

        def outcome(client, **options):
            with pytest.raises(shm_ring.Error) as raised:
                client(1, **options)
            return raised.type

        def stall(numbers):
            time.sleep(60 if numbers.any() else 0)
            return numbers

        options = dict(example=0, backend="numpy", check_batching=False, restart=False)
        with shm_ring.serve(stall, **options) as server:
            closed, orphaned = server.client(), server.client()
            calls = [gevent.spawn(outcome, client) for client in (closed, orphaned)]
            assert outcome(orphaned, timeout=0.05) is shm_ring.Timeout
            closed.close(timeout=0.01)
            assert calls[0].get(timeout=20) is shm_ring.Closed
            os.kill(server.pids[0], 9)
            assert calls[1].get(timeout=20) is shm_ring.PeerDied
    """
    run_script(script)


def test_a_signal_handler_may_wait_although_it_runs_in_the_hub():
    script = """
        import signal

        def handler(number, frame):
            assert gevent.getcurrent() is gevent.get_hub()
            with pytest.raises(shm_ring.Empty):
                queue.get(timeout=0.01)
            queue.put("handled")

        queue = shm_ring.Queue()
        signal.signal(signal.SIGALRM, handler)
        gevent.get_hub().loop.run_callback(signal.raise_signal, signal.SIGALRM)
        assert queue.get(timeout=5) == "handled"
    """
    run_script(script)


def test_a_handler_that_raises_while_a_greenlet_unpickles_loses_nothing():
    script = """
        import signal

        class Alarming:
            def __reduce__(self):
                return signal.raise_signal, (signal.SIGALRM,)

        def raise_once(number, frame):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            raise TimeoutError

        def receive():
            with pytest.raises(TimeoutError):
                queue.get()
            return queue.get(timeout=0)

        queue = shm_ring.Queue()
        queue.put(["item", Alarming()])
        signal.signal(signal.SIGALRM, raise_once)
        assert gevent.spawn(receive).get() == ["item", None]
    """
    run_script(script)


def test_a_handler_may_switch_greenlets_where_there_is_no_hub():
    """eventlet does so. The seat then moves the reply of a call whose stack has been set aside."""
    script = """
        import greenlet, signal

        def ask(depth=100):  # far down the C stack, where the other greenlet does not reach
            if depth:
                return next(map(ask, [depth - 1]))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            return client(7, timeout=20)

        def answer():
            batch = next(batcher)
            batch.reply(-batch.inputs)

        with shm_ring.Channel(0, 0) as channel, channel.client() as client:
            batcher, asker = channel.batcher(max_batch=256), greenlet.greenlet(ask)
            signal.signal(signal.SIGALRM, lambda number, frame: asker.parent.switch())
            asker.switch()
            others = [client.submit(number) for number in range(255)]
            answer()
            last = client.submit(1)
            answer()
            assert [asker.switch(), last.result(), others[5].result()] == [-7, -1, -5]
    """
    run_script(script, patched=False)


def test_what_was_received_by_reference_is_not_kept():
    script = """
        import weakref
        from shm_ring._objects.references import claimed_once

        class ByReference:  # as a CUDA tensor is
            def __reduce__(self):
                return claimed_once(np.zeros, (1,))

        queue = shm_ring.Queue()
        queue.put(ByReference())
        assert weakref.ref(queue.get())() is None
    """
    run_script(script)
