"""Rewrites a chat whose turns a template would drop or refuse, so that the model sees them all."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from tidar_jax.text import tools
from tidar_jax.text.chat import REASONING_KEYS, SYSTEM_ROLES, Turn
from tidar_jax.text.reasoning import split_reasoning
from tidar_jax.text.tools import CallForm


def for_call_form(turns: list[Turn], form: CallForm | None) -> list[Turn]:
    """Mistral's templates accept only short call ids, and Llama's and gpt-oss's one call a turn."""
    if form in (tools.MISTRAL_LIST, tools.MISTRAL_NAMED):
        return [_with_short_ids(turn) for turn in turns]
    if form == tools.LLAMA:
        return [single for turn in turns for single in _one_call_each(turn)]
    if form == tools.HARMONY:
        return [each for run in _with_results(turns) for each in _each_call_by_its_result(*run)]
    if form == tools.GEMMA:
        return [each for run in _with_results(turns) for each in _with_named_results(*run)]
    return turns


def _with_results(turns: list[Turn]) -> list[tuple[Turn, list[Turn]]]:
    """The turns, each with the results of its calls that follow it."""
    runs: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if turn["role"] == "tool" and runs and "tool_calls" in runs[-1][0]:
            runs[-1][1].append(turn)
        else:
            runs.append((turn, []))
    return runs


def _answered_calls(turn: Turn, results: list[Turn]) -> list[int]:
    """The index of each result's call: the call with its id, or else the one in its position."""
    ids = [call["id"] for call in turn.get("tool_calls", ())]
    given = (result.get("tool_call_id") for result in results)
    return [
        ids.index(call_id) if ids.count(call_id) == 1 else min(at, len(ids) - 1)
        for at, call_id in enumerate(given)
    ]


def _with_named_results(turn: Turn, results: list[Turn]) -> list[Turn]:
    """Gemma 4's template would call the tool `unknown` where a result has no id and no name."""
    names = (turn["tool_calls"][at]["function"]["name"] for at in _answered_calls(turn, results))
    return [turn, *({"name": name} | result for name, result in zip(names, results, strict=True))]


def _each_call_by_its_result(turn: Turn, results: list[Turn]) -> list[Turn]:
    """gpt-oss's template attributes a result to the latest call. It writes a call's text as
    reasoning, and refuses to have both."""
    if "tool_calls" in turn and turn["content"] and REASONING_KEYS[0] in turn:
        both = f"{turn[REASONING_KEYS[0]]}\n\n{turn['content']}"
        turn = turn | dict.fromkeys(REASONING_KEYS, both) | {"content": ""}
    runs = [[single] for single in _one_call_each(turn)]
    for at, result in zip(_answered_calls(turn, results), results, strict=True):
        runs[at].append(result)
    return [each for run in runs for each in run]


def _one_call_each(turn: Turn) -> list[Turn]:
    """Splits a turn into one turn per call. The first keeps the text and reasoning."""
    if "tool_calls" not in turn:
        return [turn]
    first, *others = turn["tool_calls"]
    blank = split_reasoning(turn)[1] | {"content": ""}
    return [turn | {"tool_calls": [first]}, *(blank | {"tool_calls": [call]} for call in others)]


def _with_short_ids(turn: Turn) -> Turn:
    def short(given: str) -> str:
        fits = len(given) == tools.ID_LEN and given.isalnum()
        return given if fits else tools.call_id(given.encode(errors="replace"))

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(str(turn.get("tool_call_id") or ""))}
    calls = [call | {"id": short(call["id"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn


def with_all_tool_fields(offered: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Fills in missing descriptions and parameters, which some templates require."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}

    def filled(function: dict[str, Any]) -> dict[str, Any]:
        return function | {key: empty[key] for key in empty if function.get(key) is None}

    return [tool | {"function": filled(tool["function"])} for tool in offered]


def with_defaults_as_text(offered: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """gpt-oss's template fails on the default of an `enum` or a `oneOf`, unless it is a string."""

    def changed(schema: Any) -> Any:
        has_choices = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if not has_choices or isinstance(schema.get("default", ""), str):
            return schema
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

    def of_function(function: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(listed := function["parameters"].get("properties"), dict):
            return function
        properties = {key: changed(schema) for key, schema in listed.items()}
        return function | {"parameters": function["parameters"] | {"properties": properties}}

    complete = with_all_tool_fields(offered)
    return [tool | {"function": of_function(tool["function"])} for tool in complete]


def arguments_as_objects(turns: list[Turn]) -> list[Turn]:
    """Wraps the text arguments of a truncated call as a single argument named `arguments`.

    Templates that render arguments one by one reject anything but an object.
    """

    def wrapped(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], Mapping):
            return call
        return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}

    return [
        turn | {"tool_calls": [*map(wrapped, turn["tool_calls"])]} if "tool_calls" in turn else turn
        for turn in turns
    ]


def tools_in_system_turn(turns: list[Turn], offered: list[dict[str, Any]] | None) -> list[Turn]:
    if not offered:
        return turns
    listing = {"role": "system", "content": tools.instructions(offered)}
    if turns[0]["role"] in SYSTEM_ROLES:
        return [_joined(turns[0], listing) | {"role": "system"}, *turns[1:]]
    return [listing, *turns]


def calls_as_text(turns: list[Turn], form: CallForm | None = None) -> list[Turn]:
    gap = "" if form == tools.LFM else "\n"

    def written(turn: Turn) -> Turn:
        calls = tools.written_calls([call["function"] for call in turn["tool_calls"]], form)
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": gap.join(filter(None, [turn["content"], calls]))}

    return [written(turn) if "tool_calls" in turn else turn for turn in turns]


def results_as_user_turns(turns: list[Turn]) -> list[Turn]:
    rewritten: list[Turn] = []
    for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = "\n".join(tools.written_result(turn["content"]) for turn in run)
            rewritten.append({"role": "user", "content": results})
        else:
            rewritten += run
    return rewritten


def one_system_turn(turns: list[Turn], *, keep_places: bool) -> list[Turn]:
    """Merges the system and developer turns into one, at the start. With `keep_places`, later ones
    are merged into the adjacent user turns instead."""
    if keep_places:
        system = list(itertools.takewhile(_is_system, turns))
        rest = system_as_user_turns(turns[len(system) :])
    else:
        system, rest = list(filter(_is_system, turns)), [t for t in turns if not _is_system(t)]
    return [_joined(*system) | {"role": "system"}, *rest] if system else rest


def system_as_user_turns(turns: list[Turn]) -> list[Turn]:
    """Merges each system turn into the adjacent user turn, or else makes it a user turn."""
    rewritten: list[Turn] = []
    for before, turn in itertools.pairwise([{}, *turns]):
        joins = _is_system(turn) or _is_system(before)
        turn = turn | {"role": "user"} if _is_system(turn) else turn
        if joins and rewritten and rewritten[-1]["role"] == turn["role"] == "user":
            turn = _joined(rewritten.pop(), turn)
        rewritten.append(turn)
    return rewritten


def alternating(turns: list[Turn]) -> list[Turn]:
    """Makes user and assistant turns alternate, starting with the user.

    Consecutive turns of one role are merged. Where that is impossible, an empty turn of the other
    role is inserted.
    """
    rewritten: list[Turn] = []
    for turn in turns:
        before = rewritten[-1] if rewritten else {"role": "system"}
        roles = (before["role"], turn["role"])
        if roles == ("user", "user") or (roles == ("assistant",) * 2 and _can_join(before, turn)):
            turn = _joined(rewritten.pop(), turn)
        elif roles == ("tool", "user"):  # Ministral's template refuses an empty reply
            rewritten.append({"role": "assistant", "content": " ", "weight": 0})
        elif turn["role"] == "assistant" and before["role"] not in ("user", "tool"):
            rewritten += [] if "tool_calls" in before else [{"role": "user", "content": ""}]
        rewritten.append(turn)
    return rewritten


def without_empty_replies(turns: list[Turn]) -> list[Turn]:
    """Drops empty replies, which Ministral's template rejects. The last turn may be continued, so
    it stays."""

    def is_empty(turn: Turn) -> bool:
        has_more = "tool_calls" in turn or split_reasoning(turn)[0]
        return turn["role"] == "assistant" and not (turn["content"] or has_more)

    return [*itertools.filterfalse(is_empty, turns[:-1]), *turns[-1:]]


def _can_join(first: Turn, second: Turn) -> bool:
    """Whether two assistant turns can be merged without losing or reordering anything."""
    same_weight = first.get("weight", 1) == second.get("weight", 1)
    return same_weight and "tool_calls" not in first and not split_reasoning(second)[0]


def _is_system(turn: Turn) -> bool:
    return turn.get("role") in SYSTEM_ROLES


def _joined(*turns: Turn) -> Turn:
    content = "\n\n".join(filter(None, (turn["content"] for turn in turns)))
    return {key: value for turn in turns for key, value in turn.items()} | {"content": content}
