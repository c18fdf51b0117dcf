"""The chat page in a headless Chromium, which can reach only our server on loopback."""

import re
import shutil
import time

import pytest

from tests.clients.script import scripted_server
from tests.serving.live import KEY
from tidar_jax import Engine
from tidar_jax.engine.prepare import make_request

pytestmark = pytest.mark.slow
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b></div><script>0</script>'
FLAGS = (
    "--headless",
    "--no-sandbox",  # Chromium's sandbox does not start as root, as in a container
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
ENTER, ESCAPE, TAB, SHIFT, RELEASE = "\ue007", "\ue00c", "\ue004", "\ue008", "\ue000"


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("it needs Debian's chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in FLAGS:
        options.add_argument(flag)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        # Given a driver's path, Selenium downloads nothing and reports nothing.
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
            yield browser


@pytest.fixture(scope="module")
def served(drafter_model):
    with scripted_server(drafter_model, f"--api-key {KEY}") as server_and_script:
        yield server_and_script


class Page:
    def __init__(self, browser, server):
        self.browser, self.server = browser, server
        browser.get(f"http://127.0.0.1:{server.port}/")
        self.wait_for_focus("key")

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    def type(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def set(self, **values):
        for name, value in values.items():
            self.browser.execute_script(
                "arguments[0].value = arguments[1]", self[f"#{name}"], value
            )

    def wait_for_focus(self, name):
        self.server.wait_until(
            lambda: self.browser.switch_to.active_element == self[f"#{name}"], 60
        )

    def ask(self, *keys):
        self.type(*keys, ENTER)
        self.wait_for_end()

    def wait_for_end(self):
        self.server.wait_until(self["#send"].is_displayed)


@pytest.fixture
def page(browser, served):
    page = Page(browser, served[0])
    page.type(KEY, ENTER)
    page.wait_for_focus("message")
    yield page
    # A script's error, and anything that the Content-Security-Policy blocks, would be logged.
    assert not [line for line in browser.get_log("browser") if line["source"] != "network"]


@pytest.fixture
def unscripted(monkeypatch, served):
    monkeypatch.setattr("tidar_jax.serving.apis.call.make_request", make_request)


def test_it_asks_for_the_key_and_keeps_it_nowhere(browser, served):
    page = Page(browser, served[0])
    assert page.texts("#model") == [""]
    page.type("wröng", ENTER)
    served[0].wait_until(lambda: "API key is missing or wrong" in page["#problem"].text, 60)
    page["#message"].click()
    page.ask("Hello")
    assert page["#message"].get_property("value") == "Hello" and not page.texts(".lane")
    page.type(KEY, ENTER)
    page.wait_for_focus("message")
    assert page["#model"].text == "local" and not page["#key"].is_displayed()
    stored = (
        "return localStorage.length + sessionStorage.length + document.cookie + location.search"
    )
    assert browser.execute_script(stored) == "0"


def test_markup_stays_text_and_reasoning_is_apart(page, served):
    served[1].says(f"<think>{MARKUP} 🙂</think>🙂 so {MARKUP}")
    page.ask(MARKUP, SHIFT, ENTER, RELEASE, "more")
    assert page.texts("#turns .question") == [f"{MARKUP}\nmore"]
    assert page.texts("#turns .reasoning") == [f"{MARKUP} 🙂"] and page[".reasoning"].is_displayed()
    assert page.texts("#turns .answer") == [f"🙂 so {MARKUP}"]
    assert not page.texts("#turns :is(img, b, script)") and page.browser.title == "tidar-jax"
    page.ask("And?")
    assert f"assistant: 🙂 so {MARKUP}|user: And?" in served[1].prompts[-1]
    page["#clear"].click()
    page.ask("Anew")
    assert served[1].prompts[-1] == "user: Anew|assistant: "


def test_the_policy_forbids_parsing_html(browser, served):
    Page(browser, served[0])
    attempt = "try { document.body.innerHTML = 'a' } catch (error) { return error.message }"
    assert "TrustedHTML" in browser.execute_script(attempt)
    browser.get_log("browser")


def test_a_race_colours_the_accepted_drafts_and_compares_the_texts(page, unscripted):
    page.set(limit=80, temperature=0.7, seed=1)
    page.type("Mina had", TAB)
    page.type(" ", TAB)  # ticks the race, and moves on to Send
    before = page.server.metrics()
    page.ask()
    drafted, ar = page.texts("#turns .answer")
    assert drafted == ar and len(ar) > 20
    assert re.fullmatch(r"[\d.]+. AR's speed. The texts are identical.", page[".verdict"].text)
    assert not page.texts(".lane:last-child mark")
    with_drafts, plain = figures = page.texts("#turns .figures")
    assert "1.00 tokens per step" in plain and "tokens/s" in plain
    counts = re.findall(r"· ([a-z ]+): (\d+) of (\d+) accepted", with_drafts)
    assert counts
    for name, *shown in counts:
        source, after = name.replace(" ", "_"), page.server.metrics()
        keys = [f"tidar_{kind}_tokens_total {source}" for kind in ("accepted", "drafted")]
        assert [after[key] - before[key] for key in keys] == list(map(int, shown))
        assert bool(page.texts(f"#turns mark[data-source={source}]")) == bool(int(shown[0]))
    page[".result button"].send_keys(ENTER)
    page.wait_for_end()
    assert page.texts("#turns .answer") == [ar, ar] and page.texts("#turns .figures") == figures


def test_a_prediction_has_its_own_colour(page, unscripted):
    page.set(limit=40, temperature=0)
    page.ask("Otto")
    [first] = page.texts("#turns .answer")
    page["#clear"].click()
    page.set(prediction=first)
    page.ask("Otto")
    assert page.texts("#turns .answer") == [first]
    assert len("".join(page.texts("#turns mark[data-source=prediction]"))) > len(first) / 2


def test_escape_stops_a_reply_on_the_server_too(page, served, monkeypatch):
    def slowly(engine, step=Engine.step):
        time.sleep(0.2)
        return step(engine)

    monkeypatch.setattr(Engine, "step", slowly)
    served[1].says("on and " * 200)
    page.type("Go", ENTER)
    page.server.wait_until(lambda: page.texts("#turns .answer") != [""])
    page.type(ESCAPE)
    page.wait_for_end()
    assert page[".figures"].text.endswith("stopped") and not page["#problem"].text
    page.server.wait_until(lambda: page.server.metrics().get("tidar_replies_total cancelled"), 60)


def test_it_fits_a_narrow_screen_in_dark_mode(page, served):
    def lightness():
        return int(re.findall(r"\d+", page["body"].value_of_css_property("background-color"))[0])

    emulate, light = page.browser.execute_cdp_cmd, lightness()
    screen = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": False}
    emulate("Emulation.setDeviceMetricsOverride", screen)
    dark = {"name": "prefers-color-scheme", "value": "dark"}
    emulate("Emulation.setEmulatedMedia", {"features": [dark]})
    served[1].says("w" * 100)
    page.ask("m" * 100)
    page["#settings summary"].click()
    widths = "return ['html', 'main', 'footer'].map((s) => document.querySelector(s).scrollWidth)"
    assert max(page.browser.execute_script(widths)) <= 320 and lightness() < 50 < light
    emulate("Emulation.clearDeviceMetricsOverride", {})
    emulate("Emulation.setEmulatedMedia", {"features": []})
