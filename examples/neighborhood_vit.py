"""Give each patch of a pretrained ViT a neighbourhood: `python examples/neighborhood_vit.py photo.jpg`."""

import argparse
import time

import numpy
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import foveate as fv


@torch.inference_mode()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--pixels", type=int, default=672, help="the side to which the image is scaled")
    parser.add_argument("--window", type=int, default=13, help="the side of a neighbourhood, in patches")
    options = parser.parse_args(arguments)

    image = Image.open(options.image).convert("RGB").resize((options.pixels, options.pixels))
    pixels = torch.from_numpy(numpy.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    model = AutoModelForImageClassification.from_pretrained(options.model)
    side = options.pixels // model.config.patch_size
    # The class token comes ahead of the grid. It sees every patch, and every patch sees it.
    neighborhood = fv.Neighborhood((side, side), options.window, offset=1) | fv.Global([0])

    for name, method in [("full", None), ("neighborhood", neighborhood)]:
        fv.hf.apply(model, method)
        model(pixels, interpolate_pos_encoding=True)  # to warm up
        start = time.perf_counter()
        probability, label = model(pixels, interpolate_pos_encoding=True).logits[0].softmax(0).max(0)
        seconds, answer = time.perf_counter() - start, model.config.id2label[int(label)]
        print(f"{name:12}  density {fv.hf.density(model):.2f}  {seconds:.2f} s  {probability:.0%} {answer}")


if __name__ == "__main__":
    main()
