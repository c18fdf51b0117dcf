"""The same as `tidar train`."""

import sys

from tidar_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
