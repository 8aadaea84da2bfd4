import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import onnx
import pytest

ODD_NAME = '</script><img id="markup" src=x>&amp;<!--'
# Acts as a reader would, and leaves what it saw in the page's title.
VISIT = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const cells = column => all("#layers tbody tr:not([hidden])").map(row => row.cells[column].textContent);
const seen = {boxes: all("svg g").length, names: cells(1), markup: !!document.getElementById("markup")};
all("#layers th")[3].click();
seen.times = cells(3).map(Number);
all("svg g")[1].onclick();
seen.detail = document.getElementById("detail").textContent;
document.getElementById("filter").value = "MARKUP";
document.getElementById("filter").dispatchEvent(new Event("input"));
seen.filtered = cells(1);
document.title = encodeURIComponent(JSON.stringify(seen));
</script>"""


def write_report(kiln, text_model, page, layers):
    nodes = " ".join(f"t{i + 1} = Softmax(t{i})" for i in range(layers))
    path = text_model(f"(float[2, 8] t0) => (float[2, 8] t{layers}) {{ {nodes} }}")
    model = onnx.load(path)
    model.graph.node[0].name = ODD_NAME
    onnx.save(model, path)
    kiln("inspect", path, "--html", page)
    return page.read_text()


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page)[1])


def test_the_page_holds_each_layers_measurements(kiln, lenet, lenet_engine, tmp_path):
    kiln(
        "inspect",
        lenet_engine,
        "--html",
        tmp_path / "r.html",
        "--against",
        lenet / "lenet5.onnx",
        "--shapes",
        "1x1x28x28",
    )
    page = (tmp_path / "r.html").read_text()
    assert not re.search(r"\b(src|href)=|@import|url\(", page)
    layers = data_of(page)["layers"]
    weights = [tensor for tensor in onnx.load(lenet / "lenet5.onnx").graph.initializer if len(tensor.dims) == 2]
    products = [layer for layer in layers if layer["op"] == "MatMul"]
    assert sorted(layer["operations"] for layer in products) == sorted(2 * w.dims[0] * w.dims[1] for w in weights)
    assert all(layer["ms"] > 0 and layer["roofline_ms"] > 0 and layer["error"] < 1e-5 for layer in products)
    assert [layer["producers"] for layer in layers] == [[], *([index] for index in range(len(layers) - 1))]
    assert (layers[0]["inputs"], layers[-1]["outputs"]) == (["images"], ["logits"])


def test_a_name_cannot_end_the_pages_data(kiln, text_model, tmp_path):
    assert data_of(write_report(kiln, text_model, tmp_path / "r.html", 1))["layers"][0]["name"] == ODD_NAME


@pytest.mark.integration
def test_a_browser_shows_sorts_and_filters_2000_layers(kiln, text_model, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    page = tmp_path / "r.html"
    page.write_text(write_report(kiln, text_model, page, 2000) + VISIT)
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    words = [
        browser,
        "--headless",
        "--no-sandbox",
        *offline,
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unquote(re.search("<title>(.*?)</title>", dom)[1]))
    assert (seen["boxes"], len(seen["names"]), seen["markup"]) == (2002, 2000, False)
    assert seen["times"] == sorted(seen["times"], reverse=True)
    assert seen["names"][:1] == seen["filtered"] == [ODD_NAME]
    assert f"Fused from: {ODD_NAME}" in seen["detail"]
