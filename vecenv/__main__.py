"""`python -m vecenv`."""

from vecenv.cli.app import main

if __name__ == "__main__":
    main()
