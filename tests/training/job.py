"""`tidar train --config smoke` in a process of its own, which prints its shards' shapes.

The first argument may name a signal that it sends itself: "SIGTERM after 7", "SIGKILL saving 30".
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from tidar_jax.checkpoints.runs.run import Writer
from tidar_jax.cli.main import main
from tidar_jax.training import loop
from tidar_jax.training.run_folder.records import Records


def arrange(name, when, step):
    log, write = Records.log, Writer.write

    def log_and_signal(records, row):
        log(records, row)
        if (when, row["step"]) == ("after", int(step)):
            os.kill(os.getpid(), getattr(signal, name))

    def signal_once_files_appear(folder):
        while not list(folder.glob(f"{step}*/weights*/*")):
            pass
        os.kill(os.getpid(), getattr(signal, name))

    def write_and_signal(writer, number, *rest):
        if (when, number) == ("saving", int(step)):
            folder = Path(writer._manager.directory)
            threading.Thread(target=signal_once_files_appear, args=[folder]).start()
        write(writer, number, *rest)

    Records.log, Writer.write = log_and_signal, write_and_signal


def first_up_matrix(backbone):
    layer = backbone["layer_0"]
    return layer["up" if "up" in layer else "expert_up"]


def print_shards(*arguments, compile_step=loop.compile_step):
    *_, state, _, batch = arguments
    trees = (state.weights, state.optimizer.mu, state.optimizer.nu) * ("backbone" in state.weights)
    shapes = [first_up_matrix(t["backbone"]).addressable_shards[0].data.shape[-2:] for t in trees]
    tokens = batch["tokens"]
    print("shards", json.dumps([*shapes, tokens.sharding.shard_shape(tokens.shape)]))
    return compile_step(*arguments)


if __name__ == "__main__":
    if sys.argv[1]:
        arrange(*sys.argv[1].split())
    loop.compile_step = print_shards
    sys.exit(main(["train", "--config", "smoke", *sys.argv[2:]]))
