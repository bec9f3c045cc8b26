"""A real JupyterLab, started as a student starts it, and a page of Chromium on it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # or cells off the screen are not drawn
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


@contextlib.contextmanager
def jupyterlab(folder, home, command=(sys.executable, "-m", "mlsys_kit")):
    """Yields the server's process and its own record of its address and token. Settings live in `home`."""
    for plugin, settings in SETTINGS.items():
        path = home / "lab" / "user-settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = [f"--port={free.getsockname()[1]}", "--ServerApp.port_retries=0", "--no-browser", *OFFLINE]
    options += ["--LabApp.expose_app_in_browser=True"]
    options += ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    server = psutil.Popen(
        [*command, "lab", folder, *options],
        env=os.environ | dict.fromkeys(places, str(home)),
        stdin=subprocess.DEVNULL,
    )
    try:
        deadline_s = time.monotonic() + 120
        while not (listening(server) and any(home.glob("jpserver-*-open.html"))):
            assert server.poll() is None and time.monotonic() < deadline_s, "JupyterLab did not start"
            time.sleep(0.1)
        yield server, json.loads(next(home.glob("jpserver-*.json")).read_text())
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [server, *server.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def listening(process):
    connections = getattr(process, "net_connections", None) or process.connections  # its name before psutil 6
    return {each.laddr.ip for each in connections() if each.status == psutil.CONN_LISTEN}


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        yield page


def open_lab(page, server, name):
    page.goto(f"{server['url']}lab/tree/{name}.ipynb?token={server['token']}")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def command(page, name):
    """Runs one of JupyterLab's commands to its end."""
    page.evaluate("name => window.jupyterapp.commands.execute(name).then(() => {})", name)


def answer(page, function, code):
    """Types `code` over the stub of `function`, runs the cell, and returns its verdict."""
    cell = page.locator(".jp-CodeCell", has_text=f"def {function}(")
    before = cell.locator(".jp-InputPrompt").inner_text()
    cell.locator(".cm-content").click()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text(code)
    command(page, "notebook:run-cell")
    cell.locator(".jp-InputPrompt", has_not_text=before).wait_for()
    return cell.locator(".jp-OutputArea-output")
