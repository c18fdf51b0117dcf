"""Records transformers' greedy replies from Granite's published weights, in `granite.json`.

pip install torch transformers && python tests/references/record_granite.py

A token's margin is how far its logit lies above the next best. Where that is tiny, another order of
summation may choose the other token.
"""

import json
from pathlib import Path

import torch
import transformers

NAME, REPLY_LEN = "ibm-granite/granite-3.1-1b-a400m-instruct", 64
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
"""Without a system message, the template would write today's date into the prompt."""
QUESTIONS = [
    "Why is the sky blue? Explain it in detail.",
    "Write a Python function that merges two sorted lists.",
    "A train travels 180 km in 2.5 hours. How far does it go in 4 hours? Show each step.",
    "Write a short story about a lighthouse keeper.",
    "Erkläre ausführlich, wie ein Kühlschrank funktioniert.",
    "Give a JSON array of five planets, each with its name, radius and number of moons.",
    "Compare TCP and UDP.",
    "Give me a recipe for pancakes.",
]


@torch.no_grad()
def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    chats = [[SYSTEM, {"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    output = model.generate(
        **inputs,
        max_new_tokens=REPLY_LEN,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best_two = torch.stack(output.logits, 1).topk(2).values
    rows = [
        {
            "messages": chat,
            "prompt": inputs["input_ids"][row][inputs["attention_mask"][row].bool()].tolist(),
            "reply": output.sequences[row, -REPLY_LEN:].tolist(),
            "margins": [round(first - second, 5) for first, second in best_two[row].tolist()],
        }
        for row, chat in enumerate(chats)
    ]
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    Path(__file__).with_name("granite.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
