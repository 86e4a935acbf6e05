"""A lent machine: what a pause costs, how soon it yields, and what an open dashboard costs."""

import multiprocessing
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean, median, stdev

import psutil
from harness import COMMAND, SLEEPY, Run, run_parts, scratch, step_seconds, tiny
from pool import QUIET, pool_in

from cloud_agents.agent import pausing
from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.pool import accounts
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.discovery import standing_pool
from cloud_agents.pool.pool import Pool
from tests.support.browser import chromium

EIGHT_LEAVES = {"agents": 0, "global_batch_size": 8, "batch_size": 1}
TURNS, TURN_SECONDS = 12, 15


@contextmanager
def process(*words: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, words)), **QUIET | options) as started:
        try:
            yield started
        finally:
            started.terminate()


def sleepy(token: str, folder: Path, seconds: float, *flags: str, **options: object):
    """An agent that alone would wait so many seconds in a step of 8 rows of 16 tokens."""
    (file := folder / "wait").write_text(str(seconds / 8 / 16))
    return process(*SLEEPY, file, "--threads=1", *flags, **options, env=joining(token, folder))


def joining(token: str, home: Path) -> dict[str, str]:
    return os.environ | {"CLOUD_AGENTS_JOIN": token, "CLOUD_AGENTS_HOME": str(home)}


def pauses(data: Path, folder: Path) -> None:
    config, chance = tiny(data) | EIGHT_LEAVES | {"max_steps": 200}, random.Random(0)
    calm = Run(config | {"agents": 1}, folder / "calm").finish()
    (lent := folder / "lent").mkdir()
    with pool_in(folder) as (_, token), sleepy(token, folder, 2), sleepy(token, lent, 2):
        run, paused_in, alone, freed = Run(config, folder), [], [], []
        while len(run.steps()) < 180:
            joined = 2 + len(paused_in)
            run.wait_for(lambda n=joined: run.log.read_text().count(" joined (") >= n)
            time.sleep(chance.uniform(3, 8))
            began = time.monotonic()
            subprocess.run([*COMMAND, "pause"], env=joining(token, lent), check=True, **QUIET)
            freed.append(time.monotonic() - began)
            paused_in.append(step := len(run.steps()))
            run.wait_for_step(step + 4)
            alone.append(step + 3)
            subprocess.run([*COMMAND, "resume"], env=joining(token, lent), check=True, **QUIET)
        summary = run.finish()
    seconds = [0.0, *step_seconds(run.steps())]
    usual = median(seconds[step] for step in alone)
    hit = [max(seconds[step - 1 : step + 2]) for step in paused_in]
    print(
        f"{len(hit)} pauses; the calm hash: {summary['weights_sha256'] == calm['weights_sha256']}"
    )
    print(f"`pause` returns after {median(freed):.1f} s, and at most {max(freed):.1f} s")
    together = median(seconds[step - 2] for step in paused_in)
    print(f"a step takes {together:.2f} s with both, and {usual:.2f} s with one")
    print(f"the longest step around a pause: {median(hit):.2f} s, and at most {max(hit):.2f} s")
    print(f"the longest of all steps: {max(seconds[5:]):.2f} s")


def when_idle(data: Path, folder: Path) -> None:
    """The agent computes for real, on one of two cores."""
    with pool_in(folder) as (_, token), ExitStack() as stack:
        stack.enter_context(process(*COMMAND, "agent", "--when-idle", "--join", token))
        run = Run(scratch(data) | {"agents": 0, "max_steps": 10**5}, folder)
        stack.callback(run.stop)
        for _ in range(3):
            run.wait_for_new_step()
            time.sleep(30)
            began = time.monotonic()
            with process(sys.executable, "-c", "while True: pass"):
                run.wait_for(lambda: not pausing.agents_at_work(), every=0.1)
                yielded = time.monotonic() - began
                time.sleep(45)
                has_stayed_away = not pausing.agents_at_work()
            began = time.monotonic()
            run.wait_for(pausing.agents_at_work, every=0.1)
            print(
                f"yields after {yielded:.1f} s, stays away: {has_stayed_away}, returns after "
                f"{time.monotonic() - began:.0f} s"
            )


@contextmanager
def dashboard(folder: Path) -> Iterator[tuple[str, psutil.Process, object]]:
    with process(*COMMAND, "dashboard", stdout=subprocess.PIPE, text=True) as server:
        url = re.search(r"http://\S+", server.stdout.readline())[0]
        with chromium(folder / "chromium") as browser:
            yield url, psutil.Process(server.pid), browser


def cpu(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes if each.is_running())


def page(data: Path, folder: Path) -> None:
    """The page is open and closed in turn, in a browser on the run's own two cores."""
    with pool_in(folder) as (servers, _), dashboard(folder) as (url, server, browser):
        run = Run(scratch(data) | {"max_steps": 10**5}, folder)
        run.wait_for_step(20)
        driver, turns = psutil.Process(browser.service.process.pid), []
        for address in ["about:blank", *[url, "about:blank"] * TURNS]:
            browser.get(address)
            time.sleep(4)
            parts = [server], servers, driver.children(recursive=True)
            first, before = len(run.steps()), [*map(cpu, parts)]
            time.sleep(TURN_SECONDS)
            used = [(cpu(p) - b) / TURN_SECONDS for p, b in zip(parts, before, strict=True)]
            turns.append([fmean(step_seconds(run.steps()[first:])), *used])
        run.stop()
    around = [(turns[n], turns[n - 1], turns[n + 1]) for n in range(1, len(turns), 2)]
    slower = [2 * shown[0] / (a[0] + b[0]) - 1 for shown, a, b in around]
    print(f"steps take {fmean(slower):.2%} longer, ± {stdev(slower) / TURNS**0.5:.2%}")
    for n, name in enumerate(("the dashboard", "the pool", "the browser"), 1):
        more = fmean(shown[n] - (a[n] + b[n]) / 2 for shown, a, b in around)
        print(f"{name} takes {more:.2%} of a core more")


def serve(connections: list[Connection]) -> None:
    for connection in connections:
        Agent(Pool.open(connection), AgentOptions(threads=1)).start()
    threading.Event().wait()


def large_page(data: Path, folder: Path) -> None:
    """One agent does 100,000 local steps. Then 100 machines join, as threads."""
    local = {"mode": "local", "local_steps": 100, "jobs_per_step": 1, "max_steps": 10**6}
    with pool_in(folder), closing(Pool.open(standing_pool())) as pool:
        logins = [accounts.invite(pool, f"pc-{n:03}") for n in range(100)]
        run = Run(tiny(data) | local | {"agents": 1}, folder)
        run.wait_for(lambda: len(run.steps()) >= 100_000, every=20)
        host = multiprocessing.get_context("spawn").Process(target=serve, args=[logins])
        host.start()
        run.wait_for(lambda: run.log.read_text().count(" joined (") > 100)
        with dashboard(folder) as (url, server, browser):
            browser.get(url)
            shown = "return document.querySelectorAll('#machines tr, #curves polyline').length"
            run.wait_for(lambda: browser.execute_script(shown) > 103)
            time.sleep(30)
            began = time.monotonic()
            browser.refresh()
            loaded, before = time.monotonic() - began, cpu([server])
            time.sleep(30)
            used = (cpu([server]) - before) / 30
            timed = "const t = performance.now(); await refresh(); return performance.now() - t"
            refresh = median(browser.execute_script(timed) for _ in range(5))
            print(browser.execute_script("return document.querySelector('dd').textContent"))
            print(
                f"the page has {len(browser.page_source) / 1e3:.0f} KB, and loads in {loaded:.2f} s"
            )
            print(f"a refresh takes {refresh:.0f} ms, and the dashboard {used:.1%} of a core")
            if picture := os.environ.get("PICTURE"):
                browser.save_screenshot(picture)
        host.kill()
        run.stop()


if __name__ == "__main__":
    run_parts(__doc__, pauses, when_idle, page, large_page)
