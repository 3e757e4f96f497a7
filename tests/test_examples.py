"""The examples run, on tiny models with random weights."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from checkpoints import TEXT, save
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_neighborhood_vit(tmp_path, capsys):
    save(tmp_path, "ViTForImageClassification", image_size=16, patch_size=2)
    Image.radial_gradient("L").save(tmp_path / "image.png")
    main = runpy.run_path(EXAMPLES / "neighborhood_vit.py")["main"]
    main([str(tmp_path / "image.png"), "--model", str(tmp_path), "--pixels", "64", "--window", "3"])
    full, sparse = map(float, re.findall(r"density (\S+)", capsys.readouterr().out))
    assert sparse < 0.5 and full == 1


def test_long_roberta(tmp_path, capsys):
    model = save(tmp_path, "RobertaForMaskedLM", "<s> $A </s>", max_position_embeddings=34)
    example, learned = runpy.run_path(EXAMPLES / "long_roberta.py"), model.roberta.embeddings.position_embeddings.weight
    example["stretch"](model, 96)
    stretched = model.roberta.embeddings.position_embeddings.weight
    assert torch.equal(stretched, torch.cat([learned, learned[2:], learned[2:]]))

    (tmp_path / "text.txt").write_text(TEXT)
    arguments = [str(tmp_path / "text.txt"), "--model", str(tmp_path), "--length"]
    example["main"]([*arguments, "128"])
    losses = set(map(float, re.findall(r"(\S+) bits", capsys.readouterr().out)))
    assert len(losses) == 3 and all(0 < loss < 20 for loss in losses)
    with pytest.raises(SystemExit):
        example["main"]([*arguments, "4096"])
    assert "one pass takes 4,094" in capsys.readouterr().err
