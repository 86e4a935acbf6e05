"""Headless Chromium, which reaches only loopback."""

import os
import shutil

import pytest
from selenium import webdriver

from tests.support.lab import wait_until

QUIET = "background-networking component-update sync quic gpu dev-shm-usage"


def chromium(folder):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("this machine has no chromium and chromedriver, and only root can install them")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless", "no-first-run", "window-size=1300,1000", "no-proxy-server"]
    flags += [f"disable-{name}" for name in QUIET.split()]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"user-data-dir={folder}"]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def shown(browser, text):
    script = "return document.body.innerText"
    return wait_until(lambda: text in browser.execute_script(script), 60)
