"""Keys, callers, and the requests that a web page can make a browser send."""

import http.client
import json

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from tests.chats import TEMPLATES, with_template
from tests.serving.live import KEY, in_a_thread
from tidar_jax.cli.main import main
from tidar_jax.serving.access import Access
from tidar_jax.serving.server_options import ServerOptions

BODY = {"prompt": "One day", "max_tokens": 1}


@pytest.fixture(scope="module")
def model(joint_model):
    return with_template(joint_model, TEMPLATES["qwen"])


@pytest.fixture(scope="module")
def server(model):
    with in_a_thread(model) as server:
        yield server


def cached_tokens(server, route, text, headers, source="127.0.0.1", **more):
    prompt = {
        "completions": {"prompt": text},
        "chat/completions": {"messages": [{"role": "user", "content": text}]},
        "responses": {"input": text},
    }[route]
    connection = http.client.HTTPConnection("127.0.0.1", server.port, source_address=(source, 0))
    server.send(connection, f"/v1/{route}", prompt | {"max_tokens": 1} | more, None, headers)
    usage = json.load(connection.getresponse())["usage"]
    connection.close()
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses"])
def test_pages_are_shared_only_within_one_key_address_and_salt(server, route):
    def cached(headers, **more):
        return cached_tokens(server, route, f"{route}: " + "Otto had a kite. " * 8, headers, **more)

    ada = {"Authorization": "Bearer ada"}
    assert cached(ada) == 0 < cached(ada) == cached({"x-api-key": "ada"})
    for other in ({}, {"Authorization": "Bearer bo"}, {"x-api-key": "cy"}, {"Authorization": "d"}):
        assert cached(other) == 0
    assert cached(ada, cache_salt="pepper") == 0 < cached(ada, cache_salt="pepper")
    # The header does not change the caller.
    assert cached(ada | {"X-Forwarded-For": "192.0.2.1"}) > 0
    try:
        assert cached(ada | {"X-Forwarded-For": "127.0.0.1"}, source="127.0.0.2") == 0
    except OSError:
        pytest.skip("this system has only one loopback address")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "http://127.0.0.1:PORT"}, 200),
        ({"Host": "other.example:PORT"}, 403),
        ({"Host": "other.example:PORT", "Origin": "http://other.example:PORT"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "LOCALHOST:1234"}, 200),
        ({"Host": "[::1]:PORT"}, 200),
    ],
)
def test_a_foreign_origin_or_host_is_refused(server, headers, status):
    headers = {name: value.replace("PORT", str(server.port)) for name, value in headers.items()}
    found, text = server.ask("/v1/completions", BODY, headers=headers)
    assert found == status == server.ask("/metrics", headers=headers)[0]
    assert status == 200 or "is not allowed; add it with --" in json.loads(text)["error"]["message"]


def test_flags_admit_more_keys_hosts_and_origins(model, capsys):
    flags = f"--api-key {KEY} --api-key second --cors https://app.example"
    with in_a_thread(model, f"{flags} --allowed-host Models.example:443") as server:

        def status(key=KEY, **headers):
            return server.ask("/v1/models", key=key, headers=headers)[0]

        assert status() == status("second") == status(None, **{"x-api-key": "second"}) == 200
        assert status("third") == status(None) == status(None, Authorization=KEY) == 401
        assert status(Host="models.example") == status(Origin="https://app.example") == 200
        assert status(Host="app.example") == status(Origin="https://models.example") == 403
        assert server.metrics()["tidar_refused_total 403"] == 2
    assert main(["serve", "--model", ".", "--http", "--allowed-host", "https://a.example"]) == 2
    assert "not a host name" in capsys.readouterr().err


def test_a_server_on_a_network_accepts_any_host_but_no_web_page_from_an_unknown_name():
    def check(allowed=(), **headers):
        listed = [(name.encode(), value.encode()) for name, value in headers.items()]
        access = Access(ServerOptions(allowed_host=list(allowed)), "0.0.0.0")
        access.check_site(HTTPConnection({"type": "http", "headers": listed}))

    check(host="models.example")
    check(host="192.0.2.1:80", origin="http://192.0.2.1:80")
    with pytest.raises(HTTPException, match="origin"):
        check(host="other.example", origin="http://other.example")
    with pytest.raises(HTTPException, match="host"):
        check(["models.example"], host="other.example")
