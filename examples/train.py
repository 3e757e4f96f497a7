"""Train a small model with any method: `python examples/train.py --method "Window(15, 0)" --task recall`."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import foveate as fv
from foveate.analysis.measuring import usable_device
from foveate.analysis.texts import Text

IGNORED = -100  # the target of a position that is not scored
Batch = tuple[Tensor, Tensor]  # tokens and targets, each (batch, length)


class Bytes:
    """Predict a text's next byte or, if the model sees ahead, a hidden 15% of them. The last tenth is held out."""

    def __init__(self, path: Path | None, length: int, causal: bool) -> None:
        text = Text(path)
        data = bytearray(text.tokens(lambda read, _: read.encode(), sys.maxsize))
        if len(data) // 10 <= length:
            raise ValueError(f"{text.name} has {len(data):,} bytes, and needs {10 * (length + 1):,} at this length")
        kinds, tokens = torch.frombuffer(data, dtype=torch.uint8).unique(return_inverse=True)
        self.parts = [part.unfold(0, length + 1, 1) for part in tokens.tensor_split([-(len(data) // 10)])]
        self.causal, self.hidden, self.vocabulary = causal, len(kinds), len(kinds) + 1

    def draw(self, batch: int, generator: torch.Generator, held_out: bool = False) -> Batch:
        part = self.parts[held_out]
        rows = part[torch.randint(len(part), (batch,), generator=generator)]
        tokens, following = rows[:, :-1], rows[:, 1:]
        if self.causal:
            return tokens, following
        places = torch.rand(tokens.shape, generator=generator).argsort(1)[:, : math.ceil(0.15 * tokens.shape[1])]
        hides = torch.zeros_like(tokens, dtype=torch.bool).scatter_(1, places, True)
        return tokens.masked_fill(hides, self.hidden), tokens.where(hides, IGNORED)


class Recall:
    """Each key stands with its value somewhere in the first 3/8. The last quarter asks for the values of random keys.

    All other tokens are blank, so no question gives an answer away, even to a model that sees ahead.
    """

    KEYS = VALUES = 8
    vocabulary = 1 + KEYS + VALUES

    def __init__(self, length: int) -> None:
        if length < 48 or length % 2:
            raise ValueError(f"recall needs an even length of at least 48, not {length}")
        self.pairs, self.places, self.questions = length // 2, 3 * length // 16, length // 8

    def draw(self, batch: int, generator: torch.Generator, held_out: bool = False) -> Batch:
        """Every draw is new, so nothing has to be held out."""
        keys = 1 + torch.arange(self.KEYS).expand(batch, -1)
        values = 1 + self.KEYS + torch.randint(self.VALUES, keys.shape, generator=generator)
        places = torch.rand(batch, self.places, generator=generator).argsort(1)[:, : self.KEYS]
        asked = torch.randint(self.KEYS, (batch, self.questions), generator=generator)
        tokens, targets = (torch.full((batch, self.pairs, 2), blank) for blank in (0, IGNORED))
        tokens[torch.arange(batch)[:, None], places] = torch.stack([keys, values], 2)
        tokens[:, -self.questions :, 0], targets[:, -self.questions :, 0] = 1 + asked, values.gather(1, asked)
        return tokens.flatten(1), targets.flatten(1)


class Model(nn.Module):
    def __init__(self, vocabulary: int, causal: bool, options: argparse.Namespace) -> None:
        super().__init__()
        dim, heads = options.dim, options.heads
        # A token is embedded with the one before it, so one lookup finds a key's value. That is learned in a hundred
        # steps, where two layers take far longer to learn to do it together.
        self.own, self.previous = nn.Embedding(vocabulary, dim), nn.Embedding(vocabulary, dim)
        self.global_tokens = None
        if options.global_tokens:
            # At the front of a causal model they would never see the text.
            self.global_tokens = fv.nn.GlobalTokens(dim, options.global_tokens, every=options.every if causal else None)

        self.blocks = nn.ModuleList()
        for _ in range(options.layers):
            method = fv.parse(options.method)  # each layer has its own, since a method may have weights
            if self.global_tokens is not None:
                if not isinstance(method, fv.Pattern):
                    raise ValueError(f"--global-tokens needs a pattern, such as a window, and not {method!r}")
                method |= self.global_tokens.pattern & fv.Causal() if causal else self.global_tokens.pattern
            # Half of each head does not turn, and so matches content at any distance.
            shared = {"method": method, "positions": fv.nn.Rotary(max(2, dim // heads // 4 * 2))}
            if options.experts:
                attention = fv.nn.MixtureOfHeads(dim, heads, experts=options.experts, **shared)
            else:
                attention = fv.nn.Attention(dim, heads, **shared)
            self.blocks.append(fv.nn.EncoderBlock(dim, heads, hidden=2 * dim, attention=attention))
        self.memory = fv.nn.Memory(dim, heads, slots=options.memory) if options.memory else None
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, vocabulary))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits, and the experts' balancing loss."""
        x, balancing = self.own(tokens) + nn.functional.pad(self.previous(tokens[:, :-1]), (0, 0, 1, 0)), 0.0
        if self.global_tokens is not None:
            extended = self.global_tokens(x)
            x = extended.x
        if self.memory is not None:
            x, _ = self.memory(x)  # to read a longer text in segments, pass this state on
        for block in self.blocks:
            if isinstance(block.self_attn, fv.nn.MixtureOfHeads):
                balancing += fv.nn.balancing_loss(block, x) / len(self.blocks)
            x = block(x)
        return self.head(x if self.global_tokens is None else extended.text(x)), balancing


class Training:
    """A task, a model and its optimiser. Runs with the same seed see the same batches, whatever the method."""

    def __init__(self, options: argparse.Namespace) -> None:
        method = fv.parse(options.method)
        causal = method.is_causal() if isinstance(method, fv.Pattern) else method.causal
        self.options, self.device = options, usable_device(options.device)
        self.task = Bytes(options.text, options.length, causal) if options.task == "text" else Recall(options.length)
        self.generator = torch.Generator().manual_seed(options.seed)
        torch.manual_seed(options.seed)
        self.model = Model(self.task.vocabulary, causal, options).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), options.rate, betas=(0.9, 0.95), fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=options.precision == "float16")

    def run(self, report: Callable[[str], object] = print) -> tuple[float, float]:
        """Train, and return the held-out loss and accuracy."""
        steps = self.options.steps
        for step in range(1, steps + 1):
            self.anneal((step - 0.5) / steps)
            loss = self.step()
            if step % 100 == 0:
                report(f"step {step:6}  loss {loss:.3f}")
        return self.evaluate()

    def anneal(self, progress: float) -> None:
        """The rate rises for the first twentieth and falls for the last fifth. Learned choices of blocks cool."""
        self.optimizer.param_groups[0]["lr"] = self.options.rate * min(1, 20 * progress, 5 * (1 - progress))
        for module in self.model.modules():
            if isinstance(module, fv.Router | fv.LearnedBlocks):
                module.temperature = 3 - 2 * progress

    def step(self) -> Tensor:
        self.model.train()
        self.optimizer.zero_grad()
        loss, _, balancing = self.score(*self.task.draw(self.options.batch, self.generator))
        self.scaler.scale(loss + 0.01 * balancing).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, batches: int = 32) -> tuple[float, float]:
        self.model.eval()
        generator = torch.Generator().manual_seed(2**32 - 1)
        draws = (self.task.draw(self.options.batch, generator, held_out=True) for _ in range(batches))
        loss, accuracy = torch.stack([torch.stack(self.score(*batch)[:2]) for batch in draws]).mean(0).tolist()
        return loss, accuracy

    def score(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """The loss in nats, the accuracy and the balancing loss."""
        dtype = getattr(torch, self.options.precision)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            logits, balancing = self.model(tokens.to(self.device))
        logits, targets = logits.float().flatten(0, 1), targets.to(self.device).flatten()
        accuracy = (logits.detach().argmax(1) == targets).sum() / (targets != IGNORED).sum()
        return nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED), accuracy, balancing


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--method", default="Causal()", help="as fv.parse reads it; if not causal, the text is masked")
parser.add_argument("--task", choices=["text", "recall"], default="text", help="what to learn")
parser.add_argument("--text", type=Path, help="a UTF-8 file, in place of Python's reference manual")
parser.add_argument("--global-tokens", type=count, help="how many to add: at the front, or in groups if causal")
parser.add_argument("--every", type=count, default=8, help="tokens between a causal model's global tokens")
parser.add_argument("--memory", type=count, help="add a memory with this many slots in each head")
parser.add_argument("--experts", type=count, help="mix heads from this many experts, two for each token")
parser.add_argument("--dim", type=count, default=64, help="the size of a token")
parser.add_argument("--heads", type=count, default=4, help="in each block")
parser.add_argument("--layers", type=count, default=2, help="the number of blocks")
parser.add_argument("--length", type=count, default=128, help="tokens in a sequence")
parser.add_argument("--batch", type=count, default=8, help="sequences in a step")
parser.add_argument("--steps", type=count, default=800, help="of the optimiser")
parser.add_argument("--rate", type=float, default=3e-3, help="the peak learning rate")
parser.add_argument("--seed", type=int, default=0, help="of the weights and batches")
parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
parser.add_argument("--precision", choices=["float32", "bfloat16", "float16"], default="float32", help="of autocast")


def main(arguments: list[str] | None = None) -> None:
    options = parser.parse_args(arguments)
    if options.text and options.task != "text":
        parser.error("--task recall reads no --text")
    try:
        loss, accuracy = Training(options).run()
    except ValueError as error:
        parser.error(str(error))
    if not math.isfinite(loss):
        sys.exit("training diverged: lower --rate")
    print(f"held out: loss {loss:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
