"""The report, as a real browser shows it."""

import os
import shutil

import numpy as np
import pytest

from cosodrt.bundle.noise_probe import noise
from cosodrt.verification.checks import RESIZE, Check
from cosodrt.verification.comparison import draw_case
from cosodrt.verification.findings import Findings
from cosodrt.verification.report import page

NAME = "<img src=x onerror=alert(1)>&amp;\"猫'</h3><script>.jpg"


@pytest.fixture
def browser(tmp_path):
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        pytest.skip("needs chromium and chromedriver on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path / 'profile'}"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def failing():
    findings = Findings({"model": "coeg-dino"}, NAME, 1, notes=[f"{NAME}\udcff"], metrics={"s": (0.9, 0.8)})
    findings.add(RESIZE, 1, NAME)
    findings.add(Check("features", "descriptors", "relative", 0.03), 0.4, NAME)
    reference = np.full((60, 80), 200, np.uint8)
    findings.offer(NAME, 0.1, lambda: draw_case(noise((60, 80)), reference, reference - 20))
    return findings


def test_the_page_shows_its_pictures_and_keeps_names_as_text(browser, tmp_path):
    (tmp_path / "report.html").write_bytes(page(failing(), "coeg-dino at 256x256", "stamp"))
    browser.get((tmp_path / "report.html").as_uri())

    def texts(selector):
        return [element.text for element in browser.find_elements("css selector", selector)]

    assert "diverges is features" in texts("#verdict.fail")[0]
    assert texts("#stages tr.fail td") == ["features", "descriptors", "relative", "0.4", "0.03", "FAIL", NAME]
    assert texts("#metrics td") == ["S", "0.9000", "0.8000", "-0.10000"]
    assert texts("h3") == [NAME] and not texts("script")
    assert texts("figcaption") == ["Input", "Reference", "Result", "Difference × 12"]

    pictures = browser.execute_script("""return [...document.images].map(image => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return [image.naturalWidth, image.naturalHeight, canvas.getImageData(0, 0, 1, 1).data[0]];
    })""")
    assert pictures == [[320, 240, red] for red in (noise((60, 80))[0, 0, 0], 200, 180, 240)]
    assert not browser.execute_script("return performance.getEntriesByType('resource')")
    assert not browser.get_log("browser")  # where a refused request or script would show

    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
