"""Stores samples of what a release writes: `python tests/formats/record.py FOLDER SAMPLE...`.

Put that release's code on PYTHONPATH. Record once for each release; a committed folder never
changes. The samples are the functions in SAMPLES, and later ones use the output of `models`.
"""

import contextlib
import json
import math
import os
import shutil
import sys
from pathlib import Path

import tidar_jax
from tidar_jax import files
from tidar_jax.cli.main import main

SMALL = {"vocab_size": 272, "width": 16, "heads": 2, "kv_heads": 1, "mlp_width": 16}
JOINT = {
    "base": "smoke",
    "model": SMALL,
    "data": {"seq_len": 32, "valid": "builtin:stories"},
    "eval": {"documents": 2, "prompts": 2, "max_new_tokens": 4},
    "stages.ar.steps": 0,
    "stages.tidar": {"steps": 400, "learning_rate": 2e-2},
    "log_every": 200,
    "checkpoint_every": 400,
}
DRAFTER = {
    "base": "drafter",
    "model.pretrained": "export",
    "drafter": {"layers": 1, "adapter_rank": 2, "head_width": 16, "shortlist_size": 48},
    "data.seq_len": 32,
    "answers": {"count": 8, "max_new_tokens": 16},
    "stages.draft": {"steps": 100, "blocks": 4, "learning_rate": 2e-2},
    "log_every": 50,
}
SWEEP = f"""\
base: smoke
model: {json.dumps(SMALL | {"layers": 1, "width": 8})}
data: {{seq_len: 32, valid: "builtin:stories"}}
eval: {{documents: 2, prompts: 0}}
stages: {{ar: {{steps: 4}}, tidar: {{steps: 4}}}}
checkpoint_every: 2
sweep:
  grid: {{stages.tidar.learning_rate: [1e-2, 1e-3, 1e-4], remat: [no]}}
"""
CHAT_RUN = {
    "base": "smoke",
    "model": SMALL | {"layers": 1, "width": 8},
    "data": {"train": "chats.jsonl", "seq_len": 64},
    "stages.ar.steps": 6,
    "stages.tidar.steps": 0,
    "checkpoint_every": 2,
}
CHAT_DRAFTER = {
    "base": "drafter",
    "model.pretrained": "export",
    "drafter": {"head_width": 16, "shortlist_size": 24},
    "data": {"train": "chats.jsonl", "seq_len": 80},
    "answers": {"count": 3, "max_new_tokens": 8},
    "stages.draft": {"steps": 4, "warmup_steps": 0},
    "checkpoint_every": 2,
    "log_every": 1,
}
QUESTIONS = ["Why?", "Say <|endoftext|> twice.", "Who?"]


def tidar(command):
    assert main(command.split()) == 0


def train(name, config):
    files.write_json(Path(f"{name}.yaml"), config)
    tidar(f"train --config {name}.yaml --run-dir {name}")


def keep_checkpoint(run, step):
    """With an earlier step than the last, the run is as a kill soon after that step leaves it."""
    for checkpoint in Path(run, "checkpoints").iterdir():
        if int(checkpoint.name) > step:
            Path(run, "eval.json").unlink(missing_ok=True)
        if int(checkpoint.name) != step:
            shutil.rmtree(checkpoint)


def name_backbone(run):
    """A drafter's file has the absolute path of its backbone."""
    from tidar_jax.checkpoints.drafters import drafter_file

    path = Path(run, drafter_file.FILE_NAME)
    drafter_file.write(path, drafter_file.read(path)._replace(backbone="export"))


def models():
    from tidar_jax.checkpoints.drafters import drafter_file, taught
    from tidar_jax.checkpoints.sources import read_model

    train("run", JOINT)
    next(Path("cache").glob("*/tidar.json")).parent.rename("prepared")
    tidar("export run export")
    tidar("export run export.gguf")
    tidar("eval --model run --data builtin:stories --documents 2 --prompts 2 --json eval.json")
    train("drafter_run", DRAFTER)
    name_backbone("drafter_run")
    taught.folder_for(model := read_model("export")).mkdir(parents=True)
    taught.store(model, drafter_file.read(Path("drafter_run")))

    replies = {}
    for name in ("run", "export", "export.gguf", "drafter_run"):
        options = {"max_new_tokens": 24, "draft_len": 3, "layout": "quadratic", "logprobs": 0}
        [reply] = tidar_jax.decode(tidar_jax.load(name), "One day", **options)
        replies[name] = {"options": options, "text": reply.text, "steps": reply.steps}
        replies[name]["logprob"] = sum(token.logprob for token in reply.logprobs)
    files.write_json(Path("replies.json"), replies)


def sweep():
    """Its first variant has ended, its second is cut short, and its third has not begun."""
    Path("sweep.yaml").write_text(SWEEP)
    tidar("sweep --config sweep.yaml --run-dir sweep")
    runs = [Path("sweep", name) for name in files.read_json(Path("sweep/sweep.json"))["variants"]]
    losses = {
        run.name: [row["loss"] for row in files.read_log(run / "metrics.jsonl")] for run in runs
    }
    files.write_json(Path("sweep_losses.json"), losses)
    keep_checkpoint(*Path("sweep/_shared").iterdir(), 4)
    keep_checkpoint(runs[0], 8)
    keep_checkpoint(runs[1], 6)
    shutil.rmtree(runs[2])


def chat_run():
    """Cut short. A message in its data spells out a control token."""
    reply = {"role": "assistant", "content": "So."}
    chats = [{"messages": [{"role": "user", "content": text}, reply]} for text in QUESTIONS]
    files.write_log(Path("chats.jsonl"), chats)
    train("chat_run", CHAT_RUN)
    keep_checkpoint("chat_run", 2)


def chat_drafter_run():
    """Cut short, on the same chats, and with most of the shipped config's values."""
    train("chat_drafter_run", CHAT_DRAFTER)
    keep_checkpoint("chat_drafter_run", 2)
    name_backbone("chat_drafter_run")


def continued_run():
    """First copy an earlier release's `chat_run` and `chats.jsonl` into the folder."""
    Path("chat_run").rename("continued_run")
    train("continued_run", CHAT_RUN)
    keep_checkpoint("continued_run", 4)


def configs():
    """What the shipped drafter configs, and one that sets almost nothing, resolve to."""
    from tidar_jax.training.config.loading import SHIPPED, read_config

    stages = {"a": {"steps": 50}, "b": {"steps": 5}, "c": {"steps": 5, "loss": {"greedy": 1}}}
    bare = {"recipe": "drafter", "model": {"pretrained": "export"}, "stages": stages}
    files.write_json(Path("bare.yaml"), bare)
    paths = sorted(SHIPPED.rglob("*drafter*.yaml"))
    names = ["bare.yaml", *(str(path.relative_to(SHIPPED).with_suffix("")) for path in paths)]
    resolved = {name: read_config(name).model_dump(mode="json") for name in names}
    Path("configs.json").write_text(json.dumps(resolved))


def prompt_cache():
    """Two units, with a made-up identity: a real one depends on the processor and the code."""
    from tidar_jax.engine.prompt_cache import cache
    from tidar_jax.engine.prompt_cache.folder import PromptFolder
    from tidar_jax.engine.scheduling.memory import RowMemory

    cache.identity_of = lambda model: b"a model"
    stored = cache.PromptCache(PromptFolder(Path(), 1 << 20), None)
    (row := RowMemory(namespace=b"a namespace")).digest(range(32), 32)
    for page, page_hash in enumerate(row.page_hashes):
        name = stored.name_of(cache.Unit(("a client", "a salt"), 0, page_hash))
        stored.folder.write(name, [b"keys %d" % page, b"values %d" % page], 1 + page)


def pointer():
    """A pointer drafter's file. First copy an earlier `export` into the folder."""
    shape = {"head_width": 16, "shortlist_size": 48, "copy_match": 0}
    train("pointer_run", DRAFTER | {"base": "pointer", "drafter": shape})
    name_backbone("pointer_run")
    Path("pointer_run/drafter.safetensors").rename("pointer.safetensors")
    shutil.rmtree("pointer_run")
    files.write_json(Path("pointer_reply.json"), pointer_reply("export", "pointer.safetensors"))


def pointer_reply(model, drafter):
    model = tidar_jax.load(model, drafter=drafter, dtype="float32")
    [reply] = tidar_jax.decode(model, "One day", max_new_tokens=24, draft_len=3, layout="linear")
    return {"text": reply.text, "steps": reply.steps}


def recording():
    """Served chats, and how teaching split them. First copy an earlier `export` into the folder."""
    from tests.serving.live import in_a_thread

    with in_a_thread(tidar_jax.load("export"), "--record recording.jsonl") as server:
        for name in ("Tom", "Mia", "The dog", "A bird", "Mum", "The sun"):
            server.client.completions.create(model="tiny", prompt=f"{name} was", max_tokens=8)
    answers, record = split_recording("export", Path())
    record.write(Path())
    files.write_json(Path("held_out_prompts.json"), {"prompts": answers.held_out})


def split_recording(model, folder):
    from tidar_jax.checkpoints.sources import read_model
    from tidar_jax.training.teach import answers, choices, held_out_record

    stored, record = read_model(model), held_out_record.HeldOutRecord.read(folder)
    config = choices.teaching_config(model, stored, "adapters")
    path = str(folder / "recording.jsonl")
    return answers.read_answers(path, stored, config, set(), record, math.inf), record


RUNS = (models, sweep, chat_run, chat_drafter_run, continued_run, configs)
SAMPLES = {f.__name__: f for f in (*RUNS, prompt_cache, pointer, recording)}

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(exist_ok=True)
    os.environ |= {"TIDAR_DATA_CACHE": "cache", "XDG_DATA_HOME": str(folder / "taught")}
    with contextlib.chdir(folder):
        for name in sys.argv[2:]:
            SAMPLES[name]()
        shutil.rmtree("cache", ignore_errors=True)
        for lock in list(Path().rglob("*.lock")):
            lock.unlink()
        for mark in Path().rglob("commit_success.txt"):  # Orbax writes this machine's path there
            mark.write_text("")
