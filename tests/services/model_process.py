"""One deployment of the tests' model: `python model_process.py NAME DEPLOYMENT LOG`.

The model doubles a number, and writes it to the log. It hangs on a negative one.
"""

import sys
import time

import numpy as np

import shm_ring


def main(name, deployment, log):
    def model(numbers):
        with open(log, "a") as file:
            file.write("".join(f"{number}\n" for number in numbers))
        time.sleep(1000 if (numbers < 0).any() else 0.01)
        return np.stack([2 * numbers, np.full_like(numbers, int(deployment))], axis=1)

    server = shm_ring.serve(
        model,
        example=0,
        backend="numpy",
        check_batching=False,  # its probes would be in the log
        name=name,
        replace=True,
        restart=True,
        batch_timeout=1,
    )
    print("serving", flush=True)
    server.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
