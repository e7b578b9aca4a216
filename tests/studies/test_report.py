import base64
import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

from ddl_mpi.cli.main import main
from ddl_mpi.config.parsing import parse_config
from ddl_mpi.errors import InputError
from ddl_mpi.methods import METHODS
from ddl_mpi.readers.pictures import write_picture
from ddl_mpi.readers.pixels import Picture
from ddl_mpi.report.arrangement import Arrangement
from ddl_mpi.report.atoms import atoms_chart
from ddl_mpi.report.chart import Chart
from ddl_mpi.report.lines import Series, curves_panel
from ddl_mpi.report.network import network_panel
from ddl_mpi.report.page import Page, Section, write_page
from ddl_mpi.report.run_page import run_page
from ddl_mpi.report.study_page import study_page
from ddl_mpi.report.style import method_style, method_styles, quantity
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.starts import random_atoms
from ddl_mpi.studies.tables import Study

MARKUP = "_<b>$x^$</b>&"
SWEEP = f"""
[study]
seeds = 2
title = "<script>alert(1)</script>"
[sweep]
faults.link_loss = [0.2, 0]
method.name = ["diffusion", "block-admm"]
[case."{MARKUP}"]
[case.star]
network.topology = "star"
"""
# Loads the report in a frame of each width, and writes down what the browser made of it.
PROBE = """<body><script>
for (const width of [360, 1200]) {
  const frame = Object.assign(document.createElement("iframe"), {src: "report.html", width, height: 800});
  frame.onload = () => {
    const page = frame.contentDocument, images = [...page.images];
    document.body.append(JSON.stringify({
      width, title: page.querySelector("h1").textContent, scripts: page.scripts.length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      zooms: images.map(image => image.width / image.naturalWidth),
    }) + "\\n");
  };
  document.body.append(frame);
}
</script>"""


def drawn(panel):
    axes = Figure().add_subplot()
    panel(axes)
    return axes


def chart_of(page, name):
    return next(chart for chart in page.charts if chart.name == name)


@pytest.fixture(scope="module")
def study(finished):
    return Study.load(finished(SWEEP))


@pytest.fixture(scope="module")
def report(study):
    assert main(["report", str(study.folder.path)]) == 0
    return study.folder.path / "report.html"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    keys = {"data.source": "synthetic", "data.samples": 100, "network.nodes": 5, "iterations": 4}
    write_picture(folder / "before.png", Picture(np.full((9, 12, 1), 200, np.uint8)))
    extras = {
        "pictures": {MARKUP: "before.png"},
        "classification": {"accuracy": 0.9, "classes": [MARKUP, 2], "confusion": [[4, 1], [0, 5]]},
    }
    config = parse_config(keys | {"faults.leave": [3], "faults.leave_at": 2})
    result = learn(config)
    result.summary.update(extras)
    RunFolder(folder).save(World(), result)
    return folder


def test_the_lines_are_the_means_in_each_methods_colour(study):
    lines = drawn(chart_of(study_page(study.folder.path), "results").panels[2]).lines
    for line, method in zip(lines, ("diffusion", "block-admm"), strict=True):
        cells = [cell for cell in study.cells if cell.method == method and cell.levels["case"] == MARKUP]
        sent = [np.mean([summary["bytes_sent"] for summary in cell.summaries.values()]) for cell in cells]
        assert line.get_xydata().tolist() == [[0, sent[1]], [0.2, sent[0]]]
        assert line.get_color() == method_style(method).color


def test_a_key_without_numbers_cannot_be_x(study):
    with pytest.raises(InputError, match="several numbers"):
        Arrangement.of(study.cells, "case")


def test_the_page_is_whole_and_names_stay_text(report):
    text = report.read_text(encoding="utf-8")
    assert "<script" not in text and "<b>" not in text
    addresses = re.findall(r'(?:src|srcset|href)="([^"#][^"]*)"', text)
    files = [address for address in addresses if not address.startswith("data:")]
    assert len(files) == text.count("<figure") > 5
    assert all((report.parent / file).read_bytes().startswith(b"%PDF") for file in files)
    first = ElementTree.fromstring(base64.b64decode(addresses[0].partition(",")[2]))
    assert MARKUP in first.itertext()


def test_a_browser_fits_the_page_to_a_phone_and_to_a_desk(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser and os.environ.get("CI") != "true":
        pytest.skip("needs chromium")
    shutil.copy(report, tmp_path)
    (tmp_path / "probe.html").write_text(PROBE)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "allow-file-access-from-files", "dump-dom"]
    flags += [f"user-data-dir={tmp_path / 'profile'}", *["no-sandbox"] * (os.geteuid() == 0)]
    command = [browser or "chromium", *(f"--{flag}" for flag in flags), (tmp_path / "probe.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    views = [json.loads(html.unescape(view)) for view in re.findall(r'\{"width".*\}', page)]
    assert sorted(view["width"] for view in views) == [360, 1200]
    for view in views:
        assert (view["title"], view["scripts"], view["overflow"]) == ("<script>alert(1)</script>", 0, 0)
        assert len(view["zooms"]) > 5 and all(zoom and 0.9 < zoom < 1.6 for zoom in view["zooms"])


def test_a_run_shows_its_dead_nodes_pictures_and_classes(run):
    page = run_page(run)
    assert page.verdict[1] == "Accuracy: 90.00% of 10 samples in 2 classes."
    assert [line.get_label() for line in drawn(chart_of(page, "network").panels[0]).lines][1:] == [
        " away at the end (1)"
    ]
    assert (drawn(chart_of(page, "pictures").panels[0]).images[0].get_array() == 200).all()
    confusion = drawn(chart_of(page, "confusion").panels[0])
    assert {text.get_position(): text.get_text() for text in confusion.texts} == {
        (0, 0): "4",
        (1, 0): "1",
        (1, 1): "5",
    }
    for chart in page.charts:
        ElementTree.fromstring(replace(chart, panels=chart.panels[:1]).render("svg")[0])


def test_a_picture_outside_the_run_is_not_put_in_the_page(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    summary = json.loads((copy / "summary.json").read_text())
    (copy / "summary.json").write_text(json.dumps(summary | {"pictures": {"x": str(run / "before.png")}}))
    with pytest.raises(InputError, match="outside its folder"):
        run_page(copy)


def test_exactly_the_unrecovered_atoms_are_boxed():
    truth = random_atoms(8, 20, 0)
    learned = -truth[::-1].copy()
    learned[2] = random_atoms(1, 20, 1)
    boxes = drawn(atoms_chart({"m": learned}, None, truth).panels[1]).collections[-1].get_paths()
    assert [box.vertices.min(axis=0).round().tolist() for box in boxes] == [[1, 1]]  # atom 5, in rows of 4


def test_a_large_network_without_positions_is_unfolded():
    nodes = np.arange(1000)
    links = np.array(sorted((node, (node + step) % 1000) for node in nodes for step in (1, -1)))
    details = {"link_source": links[:, 0], "link_target": links[:, 1], "link_bytes": links[:, 0]}
    summary = {
        "nodes": 1000,
        "topology": "edges",
        "parts": [{"nodes": nodes}],
        "absent_nodes": [],
        "lost_nodes": [],
    }
    axes = drawn(network_panel(summary, details))
    places = axes.lines[0].get_xydata()
    assert np.linalg.norm(np.diff(places, axis=0), axis=1).max() < np.ptp(places) / 100
    assert axes.collections[0].get_array().max() == 998 + 999 and not axes.texts


def test_a_page_from_another_program_is_left_alone(tmp_path):
    page, path = Page("title", ["fine"], True, []), tmp_path / "report.html"
    path.write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        write_page(page, tmp_path)
    write_page(page, tmp_path, overwrite=True)
    assert "newer" in write_page(replace(page, title="newer"), tmp_path).read_text()


def test_a_figure_from_another_program_is_left_alone(run, tmp_path):
    page = Page("title", ["fine"], True, [Section("one", [chart_of(run_page(run), "network")])])
    for _ in range(2):
        write_page(page, tmp_path)
    (tmp_path / "figures/network.pdf").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        write_page(page, tmp_path)


def test_a_folder_without_results_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "no finished run and no study" in capsys.readouterr().err


def words_in(chart):
    return " ".join(ElementTree.fromstring(chart.render("svg")[0]).itertext())


def test_every_method_has_its_own_colour_and_marker():
    styles = method_styles([*METHODS, *(f"mine:Method{number}" for number in range(16))]).values()
    assert len({s.color for s in styles}) == len({s.marker for s in styles}) == len(METHODS) + 16
    for style in styles:
        Figure().add_subplot().plot([0], **style._asdict())


def test_a_figure_has_the_users_labels_and_the_fixed_settings(finished):
    cases = '[case.a]\nmethod.name = "walk"\n[case.b]\nmethod = {name = "diffusion", step = 0.7}\n'
    folder = finished(f'[study]\nseeds = 1\n[labels]\na = "Token"\nb = "Old"\n{cases}').path
    chart = chart_of(study_page(folder, None, {"B": MARKUP, "bytes_sent": "Traffic"}), "recovery-bytes")
    words = words_in(chart)
    assert all(word in words for word in ("Token", MARKUP, "Traffic", "4 nodes", "step=0.7"))
    assert "Old" not in words
    assert drawn(chart.panels[0]).lines[-1].get_xdata()[0] == (1 + 1 + 2) * 150 * 8 * 4  # pooling, on a ring
    with pytest.raises(InputError, match="did you mean 'bytes_sent'"):
        study_page(folder, None, {"byte_sent": "Traffic"})


def test_a_measure_that_never_varies_gets_no_panel(finished):
    folder = finished('[study]\nseeds = 1\n[sweep]\nmethod.name = ["block-tree", "block-admm"]')
    chart = chart_of(study_page(folder.path), "consensus")
    assert [drawn(panel).get_xlabel() for panel in chart.panels] == ["RMS error"]
    assert "Disagreement (ACDE): 0 throughout" in chart.caption


def test_zero_has_a_place_on_a_logarithmic_axis():
    line = Series("", method_style("walk"), np.arange(3), np.array([0.1, 1e-6, 0]))
    axes = drawn(curves_panel([line], quantity("iteration"), quantity("disagreement")))
    heights = axes.transLimits.transform(axes.transScale.transform(axes.lines[0].get_xydata()))[:, 1]
    assert 1 > heights[0] > heights[1] + 0.5 > heights[2] + 0.55 > 0.55
    assert axes.get_yticklabels()[0].get_text() == "0"


@pytest.mark.parametrize("keys", [{"observe": False}, {"observed_nodes": 2}])
def test_a_run_on_one_way_links_is_drawn_with_what_was_observed(tmp_path, keys):
    keys = keys | {"data.source": "synthetic", "data.samples": 100, "iterations": 3}
    keys |= {"network.nodes": 4, "network.directed": True, "method.name": "block-push"}
    learn(parse_config(keys), folder=RunFolder(tmp_path))
    page = run_page(tmp_path)
    if "observe" in keys:
        assert {chart.name for chart in page.charts} == {"fit", "energy", "network", "atoms"}
    else:
        assert len(drawn(chart_of(page, "nodes").panels[0]).collections[0].get_paths()) == 2
        assert drawn(chart_of(page, "error").panels[-1]).get_xlabel() == "Radio energy (J)"
    arrows = drawn(chart_of(page, "network").panels[0]).collections[1]
    assert len(arrows.U) == 4 and (arrows.X * arrows.V < arrows.Y * arrows.U).all()  # clockwise


def test_both_layouts_keep_every_label_beside_its_own_panel():
    def panel(number):
        return lambda axes: axes.set(xlabel=f"across {number}", ylabel=f"up {number}", ylim=(0, 1000**number))

    def places(svg):
        texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
        return {text.text: (float(text.get("x")), float(text.get("y"))) for text in texts}

    wide, narrow = map(places, Chart("both", "", [panel(0), panel(1)]).render("svg", with_narrow=True))
    assert 0 < wide["up 0"][0] < wide["across 0"][0] < wide["up 1"][0] < wide["across 1"][0]
    assert 0 < narrow["up 0"][1] < narrow["across 0"][1] < narrow["up 1"][1] < narrow["across 1"][1]
    for layout in (wide, narrow):
        assert 5 < layout["1000"][0] - layout["up 1"][0] < 40
