"""The manual's samples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from checkpoints import TEXT
from transformers import AutoModelForCausalLM, LlamaConfig

import foveate as fv

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def taken_for_granted():
    """What a page may use without making it: the imports, some tensors and a causal model."""
    q, k, v = torch.randn(3, 2, 8, 100, 64)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 12}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes)).eval()
    packing = {"mask": torch.rand(2, 100) > 0.1, "documents": torch.arange(100).expand(2, -1) // 40}
    return {"torch": torch, "fv": fv, "q": q, "k": k, "v": v, "model": model, **packing}


def with_samples(page):
    downloads = any(re.search(r'"[\w-]+/[\w.-]+"', sample) for sample in SAMPLE.findall(read(page)))
    return pytest.param(page, id=page.name, marks=[pytest.mark.pretrained] * downloads)


@pytest.mark.parametrize("page", [with_samples(page) for page in PAGES if SAMPLE.search(read(page))])
def test_a_pages_samples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(TEXT)
    names, precision = taken_for_granted(), torch.get_float32_matmul_precision()
    try:
        for sample in SAMPLE.finditer(text := read(page)):
            # So that a traceback gives the page's own line numbers.
            exec(compile("\n" * text.count("\n", 0, sample.start(1)) + sample[1], page, "exec"), names)
    finally:
        torch.set_float32_matmul_precision(precision)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub("`[^`\n]*`", "", FENCED.sub("", read(page)))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall("^#+ (.*)", FENCED.sub("", read(target)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name}" not in read(PAGES[0])] == []
