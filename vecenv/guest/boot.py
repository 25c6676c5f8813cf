"""The script that the other Python is started on. Any Python can parse it, and so can say that it is too old."""

import os
import sys

GREETING = b"vecenv:"
OLDEST = (3, 7)


def _descriptor(number):  # type: (str) -> int
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.open_osfhandle(int(number), 0)
    return int(number)


def _problem():  # type: () -> str
    if tuple(sys.version_info[:2]) < OLDEST:
        return "is Python " + sys.version.split()[0] + ", but an env needs 3.7 or later"
    try:
        import numpy
    except Exception as error:
        return "cannot import NumPy (" + " ".join(str(error).split())[:300] + "). Install that there"
    if not hasattr(numpy.random, "Generator"):
        return "has NumPy " + numpy.__version__ + ", but an env needs 1.17 or later"
    return ""


def _import_our_package():  # type: () -> None
    """By its file: the folder that it is in holds the trainer's other packages too."""
    import importlib.util

    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("vecenv", os.path.join(home, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["vecenv"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["vecenv"])


def main():  # type: () -> None
    reading, writing = map(_descriptor, sys.argv[1:])
    # This folder's modules must not hide the env's. As with `python -m`, the working directory comes first.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [os.getcwd()] + [entry for entry in sys.path if os.path.realpath(entry) != here]
    os.write(writing, GREETING)
    problem = _problem()
    os.write(writing, problem.encode("utf-8", "replace") + b"\n")
    if not problem:
        _import_our_package()
        from vecenv.guest.server import serve

        serve(reading, writing)


if __name__ == "__main__":
    main()
