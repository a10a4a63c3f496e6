"""The web page in headless Chromium.

Each test also fails on any console error, violation of the page's policy or request to another host.
"""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect

import tensorhold
from benchmarks.browser import Visit, chromium, running_browser
from tests.servers import eventually, require

pytestmark = pytest.mark.one_machine
expect.set_options(timeout=30_000)

RUN, BLOWN = "team/diverged", "model/h.1.attn.weight"
MARKUP = "<img src=x onerror=alert(1)><b>'\"$(false)`&amp;%41+"


@pytest.fixture(scope="module")
def browser():
    require(chromium(), "chromium is not installed")
    with running_browser() as running:
        yield running


@pytest.fixture
def stranger(browser, server):
    """A visit that has not logged in."""
    visit = Visit(browser, server.url)
    yield visit
    visit.close()
    assert visit.faults == []


@pytest.fixture
def visit(stranger, server):
    stranger.open(f"view=server&token={server.token}")
    return stranger


@pytest.fixture(scope="module")
def diverged(server):
    """NaN comes at step 600 in one tensor, and then spreads to one that is earlier in the tree."""
    model = {
        f"h.{at}.{part}.weight": np.full((40, 20), at + 1.0) for at in range(3) for part in ("attn", "mlp")
    }
    with server.client() as client:
        for step in range(100, 900, 100):
            model["h.2.mlp.weight"] *= 1.5
            model["h.0.mlp.weight"] *= 1.01
            if step >= 600:
                model["h.1.attn.weight"][30:32, 10:13] = np.nan
            if step >= 700:
                model["h.0.attn.weight"][:] = np.nan
            client.save({"model": model, "lr": 0.1}, RUN, step=step, metrics={"loss": step / 100})
        eventually(lambda: all(it.health != "unscanned" for it in client.versions(RUN)))


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def fact(page, title):
    return page.locator(f'.facts dt:text-is("{title}") + dd')


def test_three_clicks_find_the_first_step_and_tensor_with_nan(stranger, server, diverged):
    page = stranger.page
    stranger.open(f"token={server.token}")
    page.get_by_role("link", name=RUN).click()
    expect(page.locator(".alarm")).to_contain_text(f"First NaN at step 600 (version 6)In {BLOWN} (6 of 800")
    page.locator(".alarm").get_by_role("link", name="step 600").click()
    expect(card(page, "Tensors with NaN").get_by_role("link")).to_have_text([BLOWN])
    card(page, "Tensors with NaN").get_by_role("link").click()
    expect(page.locator("h1")).to_have_text(BLOWN)
    expect(fact(page, "NaN")).to_have_text("6")
    expect(card(page, "Across steps")).to_contain_text("Its first NaN is at step 600")

    stranger.settle()
    heat_map = page.get_by_role("img", name="Heat map")
    box = heat_map.bounding_box()
    cell = {"x": box["width"] * 10.5 / 20, "y": box["height"] * 30.5 / 40}
    heat_map.hover(position=cell)
    expect(card(page, "Heat map")).to_contain_text("1 NaN in row 30, column 10")
    heat_map.click(position=cell)
    expect(page.locator(".values td.odd")).to_have_count(6)
    page.reload()
    expect(page.locator(".values td.odd")).to_have_count(6)


def test_a_click_on_the_timeline_opens_a_version_and_its_diff_has_the_largest_change_first(visit, diverged):
    page = visit.page
    visit.open(f"name={RUN}")
    plot = page.locator(".u-over").first
    plot.click(position={"x": plot.bounding_box()["width"] * 2 / 7, "y": 50})
    expect(page.locator("h1")).to_have_text("Version 3, step 300")
    page.get_by_role("link", name="Diff").click()
    rows = card(page, "Changes").locator("tbody tr")
    expect(rows).to_contain_text(["model/h.2.mlp.weight50%", "model/h.0.mlp.weight1%"])
    expect(card(page, "Changes")).to_contain_text("2 changed5 unchanged")
    page.get_by_label("Old version").fill("1")
    page.get_by_role("button", name="Compare").click()
    expect(rows.first).to_contain_text("125%")


def test_a_zoom_outlasts_a_commit_and_can_be_undone(visit, client, name):
    page = visit.page
    for step in range(10):
        client.save(1, name, step=step, metrics={"loss": step})
    visit.open(f"name={name}")
    plot = page.locator(".u-over").first
    plot.drag_to(plot, source_position={"x": 50, "y": 50}, target_position={"x": 200, "y": 50})
    client.save(1, name, step=10)
    expect(page.get_by_role("link", name="v11")).to_be_visible()
    zoom_out = page.get_by_role("button", name="Zoom out")
    expect(zoom_out).to_have_count(2)
    zoom_out.first.click()
    expect(zoom_out).to_have_count(0)


def test_commits_scans_and_waiting_ranks_show_up_by_themselves(visit, client, name):
    page = visit.page
    client.save(np.ones(2), name, step=1)
    visit.open(f"name={name}")

    def save(rank):
        client.save(np.array([np.nan]), name, step=2, rank=rank, world_size=3, timeout=60)

    with ThreadPoolExecutor(3) as pool:
        pool.submit(save, 0)
        expect(card(page, "Uploads in progress")).to_contain_text("Waiting for ranks 1\u20132 to arrive")
        list(pool.map(save, (1, 2)))
    expect(page.locator(".alarm")).to_contain_text("First NaN at step 2")
    expect(card(page, "Uploads in progress")).to_have_count(0)


def test_long_lists_are_paged_and_searched(visit, client, name):
    page = visit.page
    client.save({"layers": {f"w{at}": np.full(1, at) for at in range(250)}}, f"{name}/Needle")
    visit.open("")
    page.get_by_label("Search names").fill(f"{name}/nee")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody tr").click()
    page.get_by_role("link", name="v1").click()
    keys = card(page, "Tree").get_by_role("link")
    expect(keys).to_have_count(100)
    page.get_by_label("Last page").click()
    expect(keys).to_have_text([f"w{at}" for at in range(200, 250)])
    page.get_by_label("Search keys").fill("W24")
    expect(keys).to_have_count(11)
    page.reload()
    expect(keys).to_have_count(11)


def run_snippets(page, server, folder):
    """What the Python lines assign, and what each curl line prints."""
    scope, environment = {}, {**server.environment, "TENSORHOLD_URL": ""}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORHOLD_TOKEN", server.token)
        exec(page.locator(".python pre").text_content(), scope)
    scope["client"].close()
    lines = page.locator(".curl pre").text_content().split("\n")
    return scope, [subprocess.check_output(["sh", "-c", line], env=environment, cwd=folder) for line in lines]


def test_markup_stays_text_and_the_lines_to_copy_run(visit, server, client, name, tmp_path):
    page, name, key = visit.page, f"{name}/{MARKUP} \u00e9", f"{MARKUP}[0],#?\\\n\u202e\U000e0001"
    for step in (1, 2):
        state = {key: np.array([step, np.nan]), MARKUP: {MARKUP: MARKUP * step}}
        client.save(state, name, step=step, metrics={MARKUP: step, "__proto__": 5})
    eventually(lambda: client.info(name).health == "nan")
    address = f"name={quote(name)}"
    found = {}
    for view, more in {
        "names": f"contains={quote(MARKUP)}",
        "run": address,
        "version": f"{address}&version=2",
        "diff": f"{address}&view=diff",
        "tensor": f"{address}&version=2&key={quote(key)}",
    }.items():
        visit.open(more)
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main :is(img, b, [role=alert])")).to_have_count(0)
        found[view] = run_snippets(page, server, tmp_path)
    expect(page.locator("h1")).to_have_text(f"{MARKUP}[0],#?\\\\u000a\\u202e\\U000e0001")

    assert name in found["names"][0]["names"]
    assert len(found["run"][0]["versions"]) == len(json.loads(found["run"][1][0])["versions"]) == 2
    assert (
        found["version"][0]["state"][key][0] == tensorhold.load(tmp_path / "state.safetensors")[key][0] == 2
    )
    assert (
        found["diff"][0]["diff"].changes[0].key == json.loads(found["diff"][1][0])["changes"][0]["key"] == key
    )
    scope, (values, stats, history) = found["tensor"]
    assert list(scope["values"]) == [key]
    assert b"nan" in values
    assert scope["stats"][0].nans == json.loads(stats)["tensors"][0]["nans"] == 1
    assert len(scope["history"]) == len(json.loads(history)["points"]) == 2


def test_odd_tensors_are_shown_exactly(visit, client, name):
    cases = {
        "long": (np.array([2**63 - 1, -5]), ["9223372036854775807", "-5"]),
        "huge": (np.array([1e308, -np.inf, 5e-324]), ["1e308", "-\u221e", "4.9407e-324"]),
        "complex": (np.array([[1 + 2j], [3 - 4j]]), ["1 + 2j", "3 \u2212 4j"]),
        "scalar": (np.array(True), ["true"]),
        "empty": (np.zeros((0, 3)), []),
        "lod": (tensorhold.DenseTensor(np.arange(90)[:, None], [[0, 90]]), list(map(str, range(80)))),
    }
    client.save({key: tensor for key, (tensor, _) in cases.items()}, name)
    for key, (_, shown) in cases.items():
        visit.open(f"name={name}&key={key}")
        assert visit.page.locator(".values td").all_text_contents() == shown
        expect(visit.page.get_by_role("alert")).to_have_count(0)


def test_the_token_stays_out_of_addresses_and_is_shared_by_tabs(stranger, server, diverged):
    page = stranger.page
    stranger.open(f"name={RUN}")
    page.get_by_label("Token").fill("wrong")
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("alert")).to_have_text("the token is wrong")
    stranger.open(f"name={RUN}&token={server.token}")
    assert page.url == f"{server.url}/#name={RUN}"
    other = stranger.context.new_page()
    other.goto(page.url)
    expect(other.locator("h1")).to_have_text(RUN)
    other.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0
    assert not [it for it in stranger.requests if server.token in it.partition("#")[0]]
    stranger.expect_refusals(401)


def test_a_scoped_token_sees_its_part_until_it_is_revoked(stranger, client, name, diverged):
    page, token = stranger.page, client.create_token("read", "team")
    client.save(1, name)
    stranger.open(f"token={token.secret}")
    expect(page.locator("tbody a")).to_have_text([RUN])
    stranger.open("view=server")
    for title in ("Disk", "Memory"):
        expect(card(page, title)).to_contain_text("This token may not see this.")
    expect(page.get_by_role("status")).to_have_text("live")
    client.revoke_token(token)
    expect(page.get_by_label("Token")).to_be_visible()
    stranger.expect_refusals(401, 403)


def test_a_server_without_a_token_needs_no_login_and_a_restart_is_ridden_out(browser, start_server):
    server = start_server(token=None, no_token=True)
    visit = Visit(browser, server.url)
    visit.open("")
    expect(visit.page.locator("main")).to_contain_text("Nothing is stored yet")
    server.stop()
    expect(visit.page.get_by_role("status")).to_have_text("offline")
    server.start().client().save(1, "back")
    expect(visit.page.locator("tbody a")).to_have_text(["back"])
    visit.close()
    assert [it for it in visit.faults if not re.search("net::ERR_|status of 503", it)] == []


def test_the_server_view_has_disk_and_memory(visit):
    expect(card(visit.page, "Disk")).to_contain_text(re.compile(r"[\d.]+ .B free of [\d.]+ .B"))
    expect(card(visit.page, "Memory")).to_contain_text(re.compile(r"cpu[\d.]+ .?B of [\d.]+ .B"))


def test_docs_try_a_route_with_the_pages_token(visit, diverged):
    page = visit.page
    page.get_by_role("link", name="API").click()
    page.locator(".opblock-summary", has_text="/v1/names").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text(RUN)


def test_the_browser_refuses_markup_and_the_tests_notice(visit):
    with pytest.raises(Exception, match="TrustedHTML"):
        visit.page.evaluate("document.body.innerHTML = '<b>'")
    eventually(lambda: visit.page.evaluate("1") and any("violated" in it for it in visit.faults))
    visit.faults.clear()
