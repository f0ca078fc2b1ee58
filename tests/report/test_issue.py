from urllib.parse import parse_qs, urlsplit

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.plots import builders
from tests.plots.builders import BACKEND, HOSTILE
from workbench.report import text
from workbench.report.issue import issue
from workbench.results import records as r
from workbench.results.errors import InputError

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def rendered(markdown):
    return BeautifulSoup(GITHUB.render(markdown).replace("\u200b", ""), "html.parser")


def rows(table):
    return [[cell.text for cell in row.select("th, td")] for row in table.select("tr")]


def fault(*culprits, backend=BACKEND):
    return r.Finding("wrong", backend, "model", "It is wrong.", culprits)


def test_opens_with_the_conclusion_and_says_it_once(located):
    result = issue(located)
    page = rendered(result.markdown)

    assert result.title == "Wrong output from aten.upsample_bilinear2d.vec on executorch-xnnpack when scale % 1 != 0"
    assert page.p.text == f"Is it a bug? Yes. {located.reason}"
    assert page.text.count(located.reason) == 1
    assert [each.text for each in page.select("h3, h4, p > strong, summary")] == [
        "🐛 Describe the bug", "Is it a bug?", "What is the cause?", "Trigger:", "Whose is it?", "What do I do now?",
        "How to reproduce", "Releases:", "The workaround's lines:",
        "In full", "Expected and observed", "The layers around the culprit", "What was checked",
        "Measurements", "On the way to the engine", "Versions", "collect_env",
    ]  # fmt: skip
    assert "<!-- Attach plots/depth.png here" in result.markdown
    assert page.select_one("code.language-python").text == builders.REPRO
    assert [row[1] for row in rows(page.select("table")[2])[1:]] == ["confirmed", "ruled out", "not tested"]
    for fact in ("Proven culprit: aten.upsample_bilinear2d.vec in module blocks.2", "net.py:12"):
        assert fact in page.text


def words_in_sight(markdown):
    page = rendered(markdown)
    for hidden in page.select("details, pre"):
        hidden.decompose()
    return len(page.get_text().split())


def test_many_long_findings_are_read_in_under_300_words_and_none_is_lost(builder):
    sentences = [f"Sentence {n} tells of one more thing that went wrong in this run." for n in range(40)]
    culprits = [r.Culprit(f"aten.op{n % 6}.default", f"blocks.{n}", proven=True, evidence="Fails.") for n in range(12)]
    findings = [
        r.Finding(kind, BACKEND, "model", " ".join(sentences[start : start + 10]), tuple(culprits))
        for kind, start in (("wrong", 0), ("unstable", 10), ("state-leak", 20))
    ]
    markdown = issue(builder.add(*findings, r.Trigger(BACKEND, "model", None, " ".join(sentences[30:])))).markdown

    assert words_in_sight(markdown) < 300
    assert all(text in rendered(markdown).text for text in (*sentences, *(culprit.module for culprit in culprits)))


def test_the_diagnosis_is_the_title(builder):
    behaves = "as if `divisor_override` were not given"
    culprit = r.Culprit("aten.avg_pool2d.default", "blur", proven=True, behaves=behaves)
    result = issue(builder.add(r.Finding("wrong", BACKEND, "model", f"It behaves {behaves}.", (culprit,))))

    assert result.title == "aten.avg_pool2d.default on executorch-xnnpack behaves as if divisor_override were not given"
    assert f"It behaves {behaves}." in result.markdown


@pytest.mark.parametrize(
    ("backend", "listed"), [("executorch-xnnpack", set()), ("vulkan", {"llvmpipe"}), ("cuda", {"tf32"})]
)
def test_lists_only_the_software_that_took_part(tmp_path, backend, listed):
    sections = {
        "Packages": {"transformers": "5.0", "diffusers": "0.4"},
        "Vulkan": {"Device 0": "llvmpipe"},
        "Precision flags": {"cudnn.conv.fp32_precision": "tf32"},
    }
    inv = builders.Builder(tmp_path, backends=(backend,), libraries=("transformers",)).add(r.Environment("", sections))
    text = issue(inv).fields["Versions"]
    assert {word for word in ("llvmpipe", "tf32", "transformers", "diffusers") if word in text} == listed | {
        "transformers"
    }


def test_a_map_of_scattered_errors_is_left_out(tmp_path):
    reference = builders.noise(16, 32)
    inv = builders.one_pair(tmp_path, reference, reference + (builders.noise(16, 32, seed=1) > 0))
    assert "X marks" not in issue(inv, include_data=True).markdown


def test_a_suspect_is_never_called_proven(builder):
    result = issue(builder.add(fault(r.Culprit("aten.gelu.default", "act"))))

    assert result.title == "Wrong output from resize-net on executorch-xnnpack, suspect aten.gelu.default"
    assert "Suspect, not proven" in result.markdown
    assert "Proven" not in result.markdown


@pytest.mark.parametrize(
    ("kind", "party", "title"),
    [
        ("overflow", "model", "Overflow in resize-net on executorch-xnnpack, at Gemm"),
        ("wrong", "file", "Wrong output from resize-net on executorch-xnnpack: the file is not the model"),
        ("unstable", "engine", "Output of resize-net on executorch-xnnpack changes between runs, suspect Gemm"),
    ],
)
def test_a_title_has_a_suspect_only_where_the_engine_may_be_at_fault(builder, kind, party, title):
    finding = r.Finding(kind, BACKEND, "model", "It is off.", (r.Culprit("Gemm", "down"),))
    assert issue(builder.add(finding, r.Origin(BACKEND, "model", "a step", "", party))).title == title


@pytest.mark.parametrize(("answer", "is_shown"), [("confirmed", True), ("ruled out", False)])
def test_the_table_of_a_cause_that_was_ruled_out_stays_out_of_the_issue(builder, answer, is_shown):
    asked = r.Hypothesis(BACKEND, "model", "races", "Is it a race?", answer, "It was tried.")
    inv = builder.add(fault(), asked, r.Table("races", BACKEND, "model", ({"change": "using one thread"},)))
    assert ("using one thread" in issue(inv).markdown) == is_shown


def test_a_culprit_of_two_kinds_of_fault_is_listed_once(builder):
    culprit = r.Culprit("aten.gelu.default", "act", proven=True)
    inv = builder.add(fault(culprit), r.Finding("unstable", BACKEND, "model", "Runs differ.", (culprit,)))

    assert issue(inv).markdown.count("Proven culprit") == 1


def test_a_note_leaves_the_title_healthy(builder):
    note = r.Finding("jitter", BACKEND, "model", "Runs differ by rounding.", note=True)
    result = issue(builder.add(note, r.Conclusion(BACKEND, "healthy", "Fine."), r.Closed(1.0)))

    assert (result.title, result.link) == ("No fault found in resize-net on executorch-xnnpack", None)
    assert rendered(result.markdown).li.text == "jitter (a note, not a fault): Runs differ by rounding."


def test_a_simulated_device_is_labelled_and_gets_no_link(autoencoder):
    result = issue(autoencoder)
    page = rendered(result.markdown)

    assert (result.title, result.link) == ("[simulated] Zeroed output from vae (decoder) on flaky:0", None)
    assert "flaky:0 is a simulated device" in page.blockquote.text
    assert [row[:5] for row in rows(page.table)[:3]] == [
        ["backend", "stage", "status", "calls", "distinct outputs"],
        ["flaky:0", "decoder", "all-zero", "2 of 10", "1"],
        ["flaky:0", "decoder", "ok", "8 of 10", "8"],
    ]


def test_lists_which_runs_gave_what_only_when_they_differ(logged, located):
    assert [row[:2] for row in rows(rendered(issue(logged).markdown).select("table")[1])] == [
        ["runs", "status"],
        ["0, 1, 3, 4, 5, 7", "unjudged"],
        ["2, 6", "all-zero"],
    ]
    assert "Runs that differ" not in issue(located).markdown


def test_a_backend_lists_only_the_facts_that_add_to_the_machines(builder):
    machine = r.Environment("", {"Packages": {"torch": "2.13", "numpy": "2.4"}})
    inv = builder.add(machine, r.Engine(BACKEND, "engine", "device", facts={"torch": "2.10", "numpy": "2.4"}))

    assert [item.text for item in rendered(issue(inv).fields["Versions"]).select("li")] == [
        "Backend executorch-xnnpack: torch 2.10",
        "Packages: torch 2.13, numpy 2.4",
    ]


def test_a_stopped_investigation_says_so(builder, healthy):
    assert "stopped early" in issue(builder.add(r.Closed(1.0, stopped=True))).markdown
    assert rendered(issue(healthy).markdown).blockquote is None


def test_without_a_reference_it_shows_statistics(logged):
    assert rows(rendered(issue(logged).markdown).table) == [
        ["status", "calls", "min", "max", "mean", "std"],
        ["all-zero", "2 of 8", "0", "0", "0", "0"],
        ["unjudged", "6 of 8", "-1", "1.25", "0.125", "0.5"],
    ]


def test_a_text_map_shows_where_the_error_is_only_with_data(located):
    assert "........\n" * 6 + "XXXXXXXX\n" * 2 in issue(located, include_data=True).markdown
    assert "XXXXXXXX" not in issue(located).markdown


@pytest.mark.parametrize(
    ("spec", "origin", "project", "form", "second_field"),
    [
        ("executorch-xnnpack", "pytorch/executorch", "pytorch/executorch", "bug-report.yml", "Versions"),
        ("executorch-xnnpack", "pytorch/pytorch", "pytorch/pytorch", "bug-report.yml", "Versions"),
        ("inductor", "pytorch/pytorch", "pytorch/pytorch", "pt2-bug-report.yml", "Error logs"),
        ("vulkan", "microsoft/onnxruntime or the vendor", "microsoft/onnxruntime", "08-general.yml", "To reproduce"),
        ("flagos:0", "flagos-ai/Torch-FL", "flagos-ai/Torch-FL", None, "Versions"),
    ],
)
def test_links_to_the_form_of_the_project_at_fault(tmp_path, spec, origin, project, form, second_field):
    origins = [r.Origin(spec, "model", "a step", origin, "engine")]
    result = issue(builders.Builder(tmp_path, backends=(spec,)).add(fault(backend=spec), *origins), title="a&b #c 日")
    url = urlsplit(result.link)

    assert (url.netloc, url.path) == ("github.com", f"/{project}/issues/new")
    assert parse_qs(url.query) == {"title": ["a&b #c 日"]} | ({"template": [form]} if form else {})
    assert list(result.fields)[1] == second_field


@pytest.mark.parametrize("project", ["the device's vendor", "a/..", "a/b?labels=x", "a/b\n"])
def test_no_link_unless_the_project_is_a_repository(builder, project):
    assert issue(builder.add(fault(), r.Origin(BACKEND, "model", "a step", project))).link is None


@pytest.mark.parametrize("party", [None, "unknown", "model", "file", "plugin"])
def test_no_project_is_linked_until_its_part_has_failed_alone(builder, party):
    origins = [r.Origin(BACKEND, "model", "a step", "", party, "It was run.")] if party else []
    result = issue(builder.add(fault(), *origins))

    assert result.link is None
    assert "pytorch/executorch" not in result.markdown
    assert ("**Whose is it?** Not known. It was run." in result.markdown) == (party == "unknown")


def test_hostile_text_stays_text(hostile):
    markdown = issue(hostile, notes=f"{HOSTILE}\n\n# no heading\n    no code\n---", include_data=True).markdown
    page = rendered(markdown)

    assert page.select("script, a, img, em, hr, h2") == []
    assert [heading.text for heading in page.select("h3")] == ["🐛 Describe the bug", "Versions"]
    assert rows(page.select("table")[2])[1] == [HOSTILE, "confirmed", "See the conclusion above."]
    assert [block.text for block in page.select("pre")].count(HOSTILE + "\n") == 5
    assert f"{HOSTILE}\n# no heading\nno code\n---" in page.text


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text("\\`*_[]()<>|~&$#@!-+=:.;/ \n1aw", min_size=1, max_size=12).filter(str.strip))
def test_escaped_text_reads_back_the_same(source):
    line, escaped = " ".join(source.split()), text.escape(source)

    assert [(tag.name, tag.text) for tag in rendered(escaped).find_all()] == [("p", line)]
    assert rows(rendered(f"| a | b |\n|-|-|\n| {escaped} | c |").table)[1] == [line, "c"]
    assert rendered(f"x {text.code(source)}").code.text == line


def test_mentions_references_and_bare_links_do_nothing():
    assert text.escape("@a #1 http://b www.c") == "@&#8203;a \\#&#8203;1 http\\://b www\\.c"


def test_fits_githubs_limit_and_keeps_the_reproducer(builder):
    checks = [r.Hypothesis(BACKEND, "", "p", f"Question {n}?", "ruled out", "|" * 300) for n in range(400)]
    script = r.Reproducer(BACKEND, "model", builders.REPRO, 1, "")
    markdown = issue(builder.add(fault(), script, r.Environment("x" * 100_000), *checks), notes="n" * 70_000).markdown

    assert len(markdown) <= 65_536
    assert builders.REPRO in markdown
    assert "shortened to fit" in markdown


def test_a_script_too_long_for_an_issue_is_left_out_whole(builder):
    markdown = issue(builder.add(fault(), r.Reproducer(BACKEND, "model", "x = 1\n" * 20_000, 1, ""))).markdown

    assert "see repro.py" in markdown
    assert "x = 1" not in markdown


def test_a_users_template_gets_the_summary_escaped(located, tmp_path):
    path = tmp_path / "mine.md.j2"
    path.write_text("{{ report.verdict }}: {{ report.notes }}\n\n{% include 'issue/logs.md.j2' %}")

    assert issue(located, template=path, notes="*a*").fields == {
        "Description": "faulty: \\*a\\*\n\nNone: no error was recorded.\n"
    }


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ report.__class__.__init__ }}", "unsafe"),
        ("{% include '../issue.py' %}", "failed"),
        ("\n{% if %}", "Line 2"),
        ("{{ nothing }}", "'nothing' is undefined. It can use: report, observed"),
        ("{{ 'x' * 70000 }}", "65,536"),
    ],
)
def test_a_bad_template_is_an_input_error(located, tmp_path, source, complaint):
    (tmp_path / "bad.j2").write_text(source)
    with pytest.raises(InputError, match=complaint):
        issue(located, template=tmp_path / "bad.j2")


def test_an_unknown_template_lists_the_known(located):
    with pytest.raises(InputError, match="one of: executorch, pytorch"):
        issue(located, template="tensorflow")


@pytest.mark.parametrize(
    ("value", "shown"),
    [(1.234e-7, "1.23e-7"), (-0.0, "0"), (5207.4, "5207"), (2e10, "2e10"), (float("nan"), ""), (True, "yes")],
)
def test_numbers_are_short(value, shown):
    assert text.number(value) == shown
