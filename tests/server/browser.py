"""Headless Chromium, from the system's package."""

import os
import shutil

from selenium.webdriver import Chrome, ChromeOptions, ChromeService
from selenium.webdriver.common.by import By

from testkit.processes import wait_until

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


def find(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    """In one step, as a live page may replace an element at any time."""
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())", selector
    )


def leave(browser, deed):
    before = browser.current_url
    deed()
    wait_until(lambda: browser.current_url != before)


def follow(browser, text):
    leave(browser, browser.find_element(By.PARTIAL_LINK_TEXT, text).click)


def hurry(browser):
    """Makes a live page follow at once."""
    browser.execute_script("const later = setTimeout; window.setTimeout = task => later(task, 50); poll()")
