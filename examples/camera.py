"""A camera that never waits, and a tracker that always gets its newest frame.

    python examples/camera.py --fps 120 --frames 360 --delay 0.02

A simulated camera puts each frame into a `Latest`. A slower tracker gets the newest one, and skips
those that it missed. It checks that the ball is where that frame's number says, so a frame that was
half overwritten would show. More trackers, or a viewer, could read the same `Latest`.
"""

import argparse
import contextlib
import multiprocessing
import signal
import sys
import time

import numpy as np

from shm_ring import Closed, Empty, Latest, PeerDied

BALL = 8  # pixels across


def ball_at(args: argparse.Namespace, number: int) -> tuple[int, int]:
    return 3 * number % (args.height - BALL), 5 * number % (args.width - BALL)


def film(frames: Latest, args: argparse.Namespace) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process to handle
    rng = np.random.default_rng(args.seed)
    scene = rng.integers(128, size=(args.height, args.width, 3), dtype=np.uint8)
    began = time.monotonic()
    with contextlib.suppress(Closed, PeerDied):  # the main process has gone
        for number in range(args.frames):
            time.sleep(max(began + number / args.fps - time.monotonic(), 0))
            top, left = ball_at(args, number)
            image = scene.copy()  # a driver would return this: OpenCV's is capture.read()
            image[top : top + BALL, left : left + BALL] = 255
            frames.put({"image": image, "number": number, "time": time.monotonic()})
        print(f"camera: {args.frames} frames sent")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=360)
    parser.add_argument("--fps", type=float, default=120)
    parser.add_argument("--height", type=int, default=480)
    parser.add_argument("--width", type=int, default=640)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds added to each look")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    frame = {"image": np.zeros((args.height, args.width, 3), np.uint8), "number": 0, "time": 0.0}
    with Latest(frame) as frames:
        camera = multiprocessing.Process(target=film, args=(frames, args), daemon=True)
        camera.start()
        ages, number, began = [], -1, time.monotonic()
        while number < args.frames - 1:
            try:
                frame = frames.get(timeout=0.5, out=frame)  # into the same image each time
            except Empty:
                if camera.exitcode:  # a Latest ends with its creator, and not with a writer
                    sys.exit("the camera died")
                continue
            ages.append(time.monotonic() - frame["time"])
            number = int(frame["number"])
            time.sleep(args.delay)  # stands for a heavier tracker
            top = int(frame["image"].max(axis=(1, 2)).argmax())
            found = top, int(frame["image"][top, :, 0].argmax())
            if found != ball_at(args, number):
                sys.exit(f"frame {number}: the ball is at {found}, not {ball_at(args, number)}")
            if len(ages) == 1:
                print("tracking", flush=True)
        seconds = time.monotonic() - began
        camera.join()

    print(f"tracker: found the ball in {len(ages)} frames, of which the last was number {number}")
    print(f"{len(ages) / seconds:,.0f} frames/s, at a median age of {np.median(ages) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
