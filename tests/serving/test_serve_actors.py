"""The main job: many processes get their own answers from one batcher process."""

import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
from serving import actors
from serving.models import DEVICES, ROW, Stamped

import shm_ring

from support import FORK, PATIENCE, ROOT, python, run, running, succeeds, unique_name


@pytest.fixture(scope="module", params=DEVICES)
def server(request):
    with shm_ring.serve(Stamped(), example=ROW, device=request.param, name=unique_name()) as server:
        yield server


def test_sixteen_actors_get_their_own_answers(server, context):
    # A child forked from here has this process's torch; the next test forks before that.
    target = actors.ask_own_questions if context is FORK else actors.light_actor
    before = server.stats()["requests"]
    crowd = [context.Process(target=target, args=(server.client(), me)) for me in range(16)]
    for actor in crowd:
        actor.start()
    assert [succeeds(actor, 3 * PATIENCE) for actor in crowd] == [True] * 16
    stats = server.stats()
    assert stats["requests"] - before == 16 * 50
    assert (stats["clients_attached"], stats["clients_lost"]) == (0, 0)


def test_sixteen_actors_forked_before_torch_is_imported_never_get_it():
    script = """
        import multiprocessing, sys
        import shm_ring
        from serving import actors

        def actor(mailbox, me):
            actors.light_actor(mailbox.get(), me)

        fork = multiprocessing.get_context("fork")
        mailbox = fork.SimpleQueue()
        crowd = [fork.Process(target=actor, args=(mailbox, me), daemon=True) for me in range(16)]
        for each in crowd:
            each.start()
        actors.assert_no_torch()

        from serving.models import ROW, Stamped
        with shm_ring.serve(Stamped(), example=ROW, device="cpu") as server:
            for _ in crowd:
                mailbox.put(server.client())
            for each in crowd:
                each.join()
            print([each.exitcode for each in crowd] == [0] * 16, server.stats()["requests"])
    """
    done = run(python(script), cwd=ROOT / "tests")
    assert (done.stdout, done.stderr) == ("True 800\n", "")


def test_a_handle_does_not_carry_the_model(server):
    assert len(pickle.dumps(server)) < 300 and len(pickle.dumps(server.client())) < 300


def test_a_copy_of_the_server_makes_clients_without_torch_and_cannot_stop_it(server, context):
    def forked(server, me):
        actors.ask_own_questions(server.client(), me)
        server.close()

    target = forked if context is FORK else actors.light_actor_with_server
    with running(target, server, 1, context=context) as actor:
        assert succeeds(actor)
    with server.client() as policy:
        actors.ask_own_questions(policy, 2, steps=2)


def test_a_used_client_crosses_an_executor_and_both_copies_work(server, context):
    with server.client() as policy, ProcessPoolExecutor(2, context) as pool:
        actors.ask_own_questions(policy, 9, steps=2)
        assert list(pool.map(actors.ask_own_questions, [policy] * 3, range(3))) == [None] * 3
        actors.ask_own_questions(policy, 9, steps=2)


def test_an_unrelated_interpreter_attaches_by_name(server):
    script = """
        import sys, shm_ring
        from serving import actors
        actors.light_actor(shm_ring.Channel.attach(sys.argv[1]).client(), 3)
    """
    assert run(python(script, server.name), cwd=ROOT / "tests").stderr == ""
    with shm_ring.Channel.attach(server.name) as channel:
        with pytest.raises(shm_ring.NoSeat, match="own batcher"):
            channel.batcher()
        with channel.client() as policy:
            actors.ask_own_questions(policy, 4, steps=2)


def test_the_model_runs_in_a_process_of_its_own(server):
    with server.client() as policy:
        assert policy(ROW)["pid"] in set(server.pids) - {os.getpid()}
    assert pickle.loads(pickle.dumps(server)).pids == server.pids
