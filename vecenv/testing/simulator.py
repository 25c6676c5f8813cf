"""The child process of `SimulatorEnv`: takes as much memory as it is told, and answers with its pid."""

import os
import time


def main() -> None:
    held = []
    while request := os.read(0, 8):
        if (size := int.from_bytes(request, "little", signed=True)) < 0:
            return
        if size:
            held.append(b"\1" * size)
        os.write(0, os.getpid().to_bytes(8, "little"))
    time.sleep(3600)  # nobody told it to quit


if __name__ == "__main__":
    main()
