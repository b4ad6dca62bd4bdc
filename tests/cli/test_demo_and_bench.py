"""The two commands that run jobs. Nothing here asserts a speed."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from shm_ring.cli import main

from support import PATIENCE, files_in_dev_shm, is_running, run, wait_until

COMMAND = [sys.executable, "-m", "shm_ring"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_demo_reports_its_figures(device):
    pytest.importorskip("gymnasium")  # `make gpu` may have to do without
    done = run([*COMMAND, "demo", "--actors", 2, "--seconds", 1.1, "--device", device])
    assert done.stderr == ""
    assert re.search(rf"on {device} +model.share_memory\(\) +shm_ring.share\(model\)", done.stdout)
    for label in "steps per second", "median call, µs", "memory of all processes, MB":
        assert re.search(rf"{label}( +[1-9][\d,]*){{2}}", done.stdout), label
    for way in "model.share_memory()", "shm_ring.share(model)":
        assert f"starting the program with {way}" in done.stdout
        assert f"turn 2 of 2: {way}, last at " in done.stdout


@pytest.mark.parametrize(
    ("arguments", "processes"),
    [
        (["demo", "--actors", "3", "--seconds", "100"], 5),
        (["bench", "16-producers", "--full"], 17),
        (["bench", "rows", "--repeats", "100"], 6),
    ],
    ids=["demo", "transport", "serving"],
)
@pytest.mark.slow
def test_ctrl_c_leaves_nothing(arguments, processes):
    before = files_in_dev_shm()
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, process_group=0
    ) as command:

        def family():
            children = psutil.Process(command.pid).children(recursive=True)
            return len(children) >= processes and children

        try:
            children = wait_until(family, patience=90)
        finally:
            os.killpg(command.pid, signal.SIGINT)
        assert command.communicate(timeout=PATIENCE)[1] == b""
    assert command.returncode == 130
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    assert files_in_dev_shm() <= before


@pytest.mark.slow
def test_transport_bench_gives_a_table_json_and_a_plot(tmp_path):
    picture = tmp_path / "plot.png"
    done = run([*COMMAND, "bench", "transport", "--quick", "--json", "--plot", picture])
    document = json.loads(done.stdout)
    assert document["hardware"]["cores"] >= 1
    assert len({result["case"] for result in document["results"]}) == 8
    for result in document["results"]:
        if result["contender"].startswith(("shm_ring", "multiprocessing", "limit")):
            assert result["median"] > 0, result
            assert result["contender"] in done.stderr
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_serving_bench_runs_every_contender(tmp_path):
    run([*COMMAND, "bench", "serving", "--quick", "--json", tmp_path / "out.json"])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert len(results) == 9
    for result in results:
        if result["skipped"] != "torchrl not installed":
            assert result["median"] > 0, result
            sample = result["samples"][0]
            assert 0 < sample["p50_us"] <= sample["p99_us"] and sample["memory_mb"] > 0


@pytest.mark.slow
def test_service_bench_overloads_a_server_and_echoes_objects():
    done = run([*COMMAND, "bench", "overload", "echo", "--quick", "--json"])
    twice, ten_times, *echoes = json.loads(done.stdout)["results"]
    for result in twice, ten_times:
        assert result["samples"][0].keys() == {"value", "load", "growth_mb"}, result
    assert 0 < twice["samples"][0]["load"] < ten_times["samples"][0]["load"]
    assert len(echoes) == 2 and all(result["median"] > 0 for result in echoes)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "fastest"], "no case is named 'fastest'"),
        (["bench", "--json", "/no/such/folder/out.json"], "--json: cannot write"),
        (["bench", "--plot", "out.txt"], "must end in .png"),
        (["bench", "--device", "tpu"], "--device must be"),
        (["demo", "--device", "tpu"], "--device must be"),
        (["demo", "--device", "cuda:99"], "'cuda:99' is not there"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, cause, capsys):
    assert main(arguments) == 1
    assert cause in capsys.readouterr().err


def test_it_prints_its_version():
    assert re.fullmatch(r"shm-ring \d+\.\d+\S*\n", run([*COMMAND, "--version"]).stdout)
