"""Headless Chromium, from the system's package."""

import os
import shutil

from selenium.webdriver import Chrome, ChromeOptions, ChromeService

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
# It can reach nothing but the test's own server.
LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
DESK, PHONE = (1280, 800), (360, 740)


def start_browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "Chromium is missing: run `scripts/setup --tests`"
    options = ChromeOptions()
    options.binary_location = program
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # it won't start as root otherwise
    for argument in [
        "--headless",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        *QUIET,
        *LOOPBACK_ONLY,
        *as_root,
    ]:
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return Chrome(options, ChromeService(driver))


def set_screen(browser, size=DESK, scheme="light"):
    width, height = size
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
