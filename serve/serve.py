"""The same as `tidar serve`."""

import sys

from tidar_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
