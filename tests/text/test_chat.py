from tidar_jax.text.chat import PLAIN_TEMPLATE, Chat, render
from tidar_jax.text.conversation import plain_turns
from tidar_jax.text.transcript import transcripts

VARIABLES = {"eos_token": "</s>"}


def chat(*roles):
    return [{"role": role, "content": "Hi"} for role in roles]


def test_the_usual_roles_may_be_in_any_case():
    turns = plain_turns(chat("User ", "ASSISTANT"))
    [(text, replies, _)] = transcripts(PLAIN_TEMPLATE, Chat(turns, None, VARIABLES))
    assert text == "user:\nHi\nassistant:\nHi</s>\n"
    assert [text[first:end] for first, end in replies] == ["Hi"]


def test_another_role_reaches_the_template_as_it_is():
    assert (
        render(PLAIN_TEMPLATE, chat("Narrator"), VARIABLES, generation_prompt=False)
        == "Narrator:\nHi\n"
    )
