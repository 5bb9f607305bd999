"""``python -m cutlass_edu``: the same as the ``cutlass-edu`` command."""

from cutlass_edu.cli import main

if __name__ == "__main__":
    main()
