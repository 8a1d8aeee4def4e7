"""Entry point that runs `edge-asd` as `python -m edge_asd`."""

from edge_asd.cli import main

if __name__ == "__main__":
    main(prog_name="edge-asd")
