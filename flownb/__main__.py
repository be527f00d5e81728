"""`python -m flownb`."""

from flownb.cli.main import main

if __name__ == "__main__":
    main()
