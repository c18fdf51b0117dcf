"""Ten requests of a coding agent that works on two files. The replies that it keeps are scripted.

As agents do, it sends the current file with each task, starts each task in a new chat, and stays in
the chat to report a failure. So prompt lookup already has the file, and no request is sent twice.
"""

from typing import NamedTuple

SYSTEM = "You are a coding agent in a Python repository. "
FORMATS = {
    "whole files": "Say in one sentence what you change. Then write the whole updated file.",
    "changed functions": "Say what you change. Then write only the functions that change.",
}
FILES = {
    "stock.py": """class Stock:
    def __init__(self):
        self.counts = {}

    def add(self, name, count):
        self.counts[name] = self.counts.get(name, 0) + count

    def remove(self, name, count):
        self.counts[name] -= count
""",
    "orders.py": """def order_total(order, prices):
    total = 0
    for name, count in order.items():
        total += prices[name] * count
    return total


def ship(order, stock):
    for name, count in order.items():
        stock.remove(name, count)
""",
}


class Task(NamedTuple):
    file: str
    instruction: str
    edit: tuple[str, str] | None
    """The text that is replaced in the file afterwards, and its replacement. None if undone."""
    failure: str | None = None
    """What the agent reports in a second request of the same chat."""


def _before(line, new):
    return line, new + line


TASKS = [
    Task(
        "stock.py",
        "Make remove raise a ValueError if there are too few items.",
        _before(
            "        self.counts[name] -= count\n",
            "        if self.counts[name] < count:\n            raise ValueError(name)\n",
        ),
        "The tests fail with KeyError: 'pear' in remove. Fix it.",
    ),
    Task("orders.py", "Add a discount argument to order_total.", None),
    Task(
        "orders.py",
        "Add a discount argument to order_total. It is a percentage, and 0 by default.",
        (
            "prices):\n",
            "prices, discount=0):\n"
            "    prices = {k: v * (1 - discount / 100) for k, v in prices.items()}\n",
        ),
    ),
    Task(
        "stock.py",
        "Make add raise a ValueError if count is negative.",
        _before(
            "        self.counts[name] = self",
            "        if count < 0:\n            raise ValueError(count)\n",
        ),
    ),
    Task(
        "orders.py",
        "Make ship return the number of items that it shipped.",
        ("remove(name, count)\n", "remove(name, count)\n    return sum(order.values())\n"),
        "The tests fail: ship returned 2, and 5 was expected. Fix it.",
    ),
    Task(
        "stock.py",
        "Add a method total that returns the number of items.",
        _before(
            "    def add", "    def total(self):\n        return sum(self.counts.values())\n\n"
        ),
    ),
    Task("orders.py", "Add type annotations.", None),
    Task("stock.py", "Add a docstring to each method.", None),
]


def replay(ask, edit_format):
    """Calls `ask` with each chat in turn, and returns the completions that it gave."""
    files, replies = dict(FILES), []
    for file, instruction, edit, failure in TASKS:
        chat = [
            {"role": "system", "content": SYSTEM + FORMATS[edit_format]},
            {"role": "user", "content": f"{file}:\n```python\n{files[file]}```\n\n{instruction}"},
        ]
        replies.append(ask(chat))
        if failure:
            said = {"role": "assistant", "content": replies[-1].text}
            replies.append(ask([*chat, said, {"role": "user", "content": failure}]))
        if edit:
            assert edit[0] in files[file]
            files[file] = files[file].replace(*edit)
    return replies
