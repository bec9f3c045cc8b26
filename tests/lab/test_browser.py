"""A student's first minutes, in a real browser."""

import ipaddress
import shutil

import pytest

if not shutil.which("chromium"):
    pytest.skip("needs chromium on the PATH", allow_module_level=True)
pytest.importorskip("jupyterlab")
expect = pytest.importorskip("playwright.sync_api").expect

from tests.lab import browser  # noqa: E402

HANDLE = ".noUi-handle, .ui-slider-handle"  # a slider's, in ipywidgets 8 and 7
SWITCH = """def switch(data, predicate):
    return (DEAD, DEAD) if predicate is DEAD else (DEAD, data) if {}predicate else (data, DEAD)

exercises.switch.check(switch)"""


def test_a_student_works_through_lab_1(tmp_path, monkeypatch):
    monkeypatch.setenv("MLSYS_KIT_QUICK", "1")
    expect.set_options(timeout=30_000)
    folder = tmp_path / "my labs"
    with browser.jupyterlab(folder, tmp_path / "home") as (process, server), browser.chromium() as page:
        assert all(ipaddress.ip_address(address).is_loopback for address in browser.listening(process))
        for token in ("", "?token=wrong"):
            assert page.request.get(f"{server['url']}api/contents{token}").status == 403

        browser.open_lab(page, server, "01_control_flow")
        browser.command(page, "notebook:run-all-cells")
        expect(page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
        expect(page.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)
        expect(page.get_by_text("Not attempted.")).to_have_count(5)

        explorer = page.locator(".widget-vbox", has=page.locator(HANDLE)).first
        picture = explorer.locator(".widget-html-content")
        expect(picture.locator("svg")).to_be_visible()
        before = picture.text_content()
        explorer.locator(HANDLE).press("ArrowRight")
        expect(picture).not_to_have_text(before)

        verdict = browser.answer(page, "switch", SWITCH.format("not "))
        expect(verdict).to_contain_text("the wrong way round")
        expect(verdict.get_by_text("Hint 2")).to_be_hidden()
        verdict.get_by_text("Hint 1").click()
        expect(verdict.get_by_text("Hint 2")).to_be_visible()
        expect(browser.answer(page, "switch", SWITCH.format(""))).to_contain_text("Passed.")

        browser.command(page, "docmanager:save")
        assert "if predicate is DEAD else" in (folder / "01_control_flow.ipynb").read_text("utf-8")
