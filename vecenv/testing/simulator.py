"""The child process of `SimulatorEnv`: takes as much memory as it is told, and answers with its pid."""

import contextlib
import os
import time


def serve() -> bool:
    """Returns whether it was told to quit."""
    held = []
    while request := os.read(0, 8):
        if (size := int.from_bytes(request, "little", signed=True)) < 0:
            return True
        if size:
            held.append(b"\1" * size)
        os.write(1, os.getpid().to_bytes(8, "little"))
    return False


def main() -> None:
    with contextlib.suppress(OSError):
        if serve():
            return
    time.sleep(3600)


if __name__ == "__main__":
    main()
