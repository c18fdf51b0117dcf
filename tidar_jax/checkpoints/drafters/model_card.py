"""Writes a folder that is ready to upload to Hugging Face: the drafter and a model card."""

import re
from pathlib import Path

from tidar_jax import files
from tidar_jax.checkpoints.drafters import drafter_file
from tidar_jax.checkpoints.drafters.drafter_file import DrafterFile
from tidar_jax.checkpoints.huggingface.hub_names import NAME

CARD = """\
---
{metadata}---

# A TiDAR drafter for `{backbone}`

With it, tidar-jax drafts several tokens at a time, and verifies them with the model itself.
It changes the speed, and never the text. It also works on quantised and fine-tuned copies.

```python
import tidar_jax

model = tidar_jax.load("{backbone}", drafter="OWNER/NAME")  # this repository's name
print(tidar_jax.decode(model, "Once upon a time")[0].text)
```

| | |
|---|---|
| Trained for | {config.draft_len} tokens a step |
{rows}| First drafts accepted, as its run last measured | {config.acceptance:.0%} |
"""


def write_folder(folder: Path, contents: DrafterFile) -> None:
    """Writes the drafter and its model card. A local backbone's path is reduced to its last part,
    so that the upload reveals no path."""
    metadata: dict[str, object] = {"library_name": "tidar-jax", "tags": ["speculative-decoding"]}
    if name := NAME.fullmatch(backbone := contents.backbone):
        metadata["base_model"] = name["repository"]
    else:
        backbone = re.sub(r"[^\w.-]", "_", Path(backbone).name)
    folder.mkdir(exist_ok=True)
    drafter_file.write(folder / drafter_file.FILE_NAME, contents._replace(backbone=backbone))
    config = contents.drafter.config
    rows = "".join(f"| {name} | {value} |\n" for name, value in config.summary().items())
    values = {"metadata": files.as_yaml(metadata), "config": config, "rows": rows}
    with files.replacing(folder / "README.md") as partial:
        partial.write_text(CARD.format(backbone=backbone, **values), "utf-8")
