"""A review page in a real browser, driven as a user would drive it."""

import json
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import wait_for


def data_of(page):
    """What a page holds, without a browser."""
    return json.loads(re.search(r'type="application/json">(.*?)</script>', Path(page).read_text())[1])


def words_of(page):
    data = data_of(page)
    return "\n".join([*data["warnings"], *data["summary"], *(each["name"] for each in data["pictures"])])


class Browser:
    def __init__(self, driver, downloads):
        self.driver, self.downloads = driver, downloads

    def open(self, page):
        self.driver.get(Path(page).absolute().as_uri())
        wait_for(lambda: self.text("#status"))

    def reload(self):
        self.driver.refresh()
        wait_for(lambda: self.text("#status"))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector):
        return self.find(selector).text

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.driver).send_keys(*keys).perform()

    def only(self, words="", kind="All cases"):
        """Filters the cases, and gives how many are listed."""
        from selenium.webdriver.support.select import Select

        Select(self.find("#kind")).select_by_visible_text(kind)
        self.find("#filter").clear()
        self.find("#filter").send_keys("x\ue003", words)  # so that an empty filter is typed too
        self.find("h1").click()
        return self.driver.execute_script("return document.querySelectorAll('#cases option:not([hidden])').length")

    def left(self):
        return int(self.text("#status").split()[0])

    def save(self):
        """The downloaded file. The page has raised no error until then."""
        before = set(self.downloads.glob("*.csv"))
        self.find("#save").click()
        assert [line for line in self.driver.get_log("browser") if line["source"] != "network"] == []
        return wait_for(lambda: [each for each in set(self.downloads.glob("*.csv")) - before if each.stat().st_size])[0]


@contextmanager
def chromium():
    program, service = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and service):
        assert not os.environ.get("NEEDS_A_BROWSER"), "chromium or chromedriver is missing"
        pytest.skip("the pages' tests need chromium and chromedriver")
    from selenium import webdriver

    with tempfile.TemporaryDirectory() as downloads:
        options = webdriver.ChromeOptions()
        options.binary_location = program
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
        for flag in [*flags.split(), "disable-sync", "disable-dev-shm-usage", "window-size=1366,768"]:
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")
        options.add_experimental_option("prefs", {"download.default_directory": downloads})
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        with webdriver.Chrome(options, webdriver.ChromeService(service)) as driver:
            yield Browser(driver, Path(downloads))
