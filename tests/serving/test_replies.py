from tests.chats import TEMPLATES, with_template
from tidar_jax import Chunk
from tidar_jax.serving.apis.call import Context, Defaults
from tidar_jax.serving.apis.fields import parsed
from tidar_jax.serving.apis.openai.chat_requests import ChatBody
from tidar_jax.serving.apis.openai.completion_replies import CompletionAnswer


def test_a_chat_s_choices_begin_in_order(joint_model):
    context = Context(with_template(joint_model, TEMPLATES["qwen"]), "", Defaults({}))
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 3, "stream": True}
    call = parsed(ChatBody, body).call(context)
    answer = CompletionAnswer(call, list(call.requests(context)), context)
    events = answer.add(2, Chunk("a", [1], None, [], None))
    assert [event["choices"][0]["index"] for event in events] == [0, 1, 2]
