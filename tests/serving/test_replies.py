from tests.chats import TEMPLATES, with_template
from tidar_jax import Chunk
from tidar_jax.serving import openai_requests
from tidar_jax.serving.openai_replies import Answer


def test_a_chat_s_choices_begin_in_order(joint_model):
    model = with_template(joint_model, TEMPLATES["qwen"])
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 3, "stream": True}
    call = openai_requests.parse(body, openai_requests.Defaults({}), chat=True)
    answer = Answer(call, list(call.requests(model)), "", model)
    events = answer.add(2, Chunk("a", [1], None, [], None))
    assert [event["choices"][0]["index"] for event in events] == [0, 1, 2]
