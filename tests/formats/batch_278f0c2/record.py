"""Recorded the cut jobs in this folder: `python record.py COMMIT`, with that commit's package.

Each job ran whole, which `OUTPUT.whole` keeps. `OUTPUT` is what a kill in its last row but one
leaves, and `OUTPUT.job` is its note. The recorded files never change.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from tidar_jax.cli.main import main

HERE = Path(__file__).resolve().parent
FLAGS = "--model export --dtype float32 --max-new-tokens 6 --temperature 1 --seed 5"
JOBS = {
    "278f0c2": {
        "rows.jsonl": "rows.jsonl --cache full",
        "table.jsonl": "table.csv",
        "table.csv": "table.csv",
        "prompts.tsv": "prompts.txt",
        "openai.jsonl": "openai.jsonl",
        "array.jsonl": "array.json",
    },
    "944258e": {"rows.jsonl": "rows.jsonl --cache exact", "table.jsonl": "table.csv"},
}

if __name__ == "__main__":
    commit = sys.argv[1]
    (outputs := HERE / f"cut_by_{commit}").mkdir()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(HERE.parent / "v1/export", "export")
        shutil.copytree(HERE / "inputs", "inputs")
        for output, job in JOBS[commit].items():
            main(f"serve {FLAGS} --output {output} --input inputs/{job}".split())
            *finished, cut, _ = Path(output).read_text().splitlines(keepends=True)
            (outputs / output).write_text("".join(finished) + cut[: len(cut) // 2])
            shutil.copy(output, outputs / f"{output}.whole")
            shutil.copy(f"{output}.job", outputs)
