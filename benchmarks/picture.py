"""Draws the manual's pictures: the report of a run that loses machines, and the dashboard."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import AGENT, COMMAND, ROOT, SLEEPY, Run, llama, run_parts, shakespeare
from selenium.webdriver.remote.webdriver import WebDriver

from cloud_agents.launch.servers import free_port
from cloud_agents.pool.discovery import standing_pool
from tests.support.browser import chromium

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def process(*words: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, words)), **QUIET | options) as started:
        try:
            yield started
        finally:
            started.terminate()


@contextmanager
def pool_in(folder: Path) -> Iterator[None]:
    os.environ["CLOUD_AGENTS_HOME"] = str(folder / "home")
    with process(*COMMAND, "pool", "--port", free_port()):
        while not standing_pool():
            time.sleep(0.1)
        yield


def sleepy(token: str, folder: Path, seconds: float, *flags: str, **options: object):
    """An agent that alone would wait so many seconds in a step of 8 rows of 16 tokens."""
    (file := folder / "wait").write_text(str(seconds / 8 / 16))
    return process(*SLEEPY, file, "--threads=1", *flags, **options, env=joining(token, folder))


def joining(token: str, home: Path) -> dict[str, str]:
    return os.environ | {"CLOUD_AGENTS_JOIN": token, "CLOUD_AGENTS_HOME": str(home)}


def screenshot(browser: WebDriver, name: str, height: int) -> None:
    size = {"width": 1100, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.execute_script("document.documentElement.style.overflow = 'hidden'")
    browser.save_screenshot(ROOT / "docs" / name)


def survived(data: Path, folder: Path) -> None:
    """The run loses an agent, and then its coordinator."""
    config = shakespeare(data) | {"max_steps": 300, "warmup_steps": 20, "run_name": "shakespeare"}
    config |= {"eval_steps": 60, "max_eval_examples": 64, "global_batch_size": 6, "batch_size": 2}
    # The report names its data, and a picture should show no path of the machine that drew it.
    config["data"] = Path(shutil.copy(config["data"], folder)).name
    run = Run(config, folder)
    run.wait_for_step(40)
    run.processes(AGENT)[0].kill()
    run.wait_for_step(190)
    run.kill()
    run = Run(config, folder)
    run.finish()
    with chromium(folder / "chromium") as browser:
        browser.get((run.output / "report.html").as_uri())
        screenshot(browser, "survived.png", height=1000)


def live(data: Path, folder: Path) -> None:
    """Four simulated machines share a run, and then one is paused."""
    config = llama(data, layers=2, width=96, mlp=256) | {
        "max_length": 16,
        "run_name": "shakespeare",
    }
    config |= {"agents": 0, "global_batch_size": 16, "batch_size": 1, "max_steps": 600}
    with pool_in(folder), ExitStack() as stack:
        for name, seconds in {"desktop": 0.6, "gaming-pc": 0.4, "laptop": 1.6, "attic": 1}.items():
            token = subprocess.check_output([*COMMAND, "invite", name], text=True)
            (folder / name).mkdir()
            stack.enter_context(sleepy(token, folder / name, seconds))
        Run(config | {"max_steps": 30, "run_name": "first-try"}, folder / "first").finish()
        run = Run(
            config | {"eval_steps": 50, "max_eval_examples": 16, "eval_fraction": 0.01}, folder
        )
        stack.callback(run.stop)
        run.wait_for_step(150)
        subprocess.run(
            [*COMMAND, "pause", "--for=2h"], env=joining(token, folder / name), check=True
        )
        page = stack.enter_context(
            process(*COMMAND, "dashboard", stdout=subprocess.PIPE, text=True)
        )
        browser = stack.enter_context(chromium(folder / "chromium"))
        browser.get(re.search(r"http://\S+", page.stdout.readline())[0])
        run.wait_for_step(210)
        screenshot(browser, "dashboard.png", height=730)


if __name__ == "__main__":
    run_parts(__doc__, survived, live)
