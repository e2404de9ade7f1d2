"""`python -m lit_moe` is `lit-moe`."""

from lit_moe.cli import main

if __name__ == "__main__":
    main()
