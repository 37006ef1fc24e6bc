"""Hides a script among unrelated code, as it stands in a real training script."""

import ast
import random

# Each block needs only those before it. All names begin with `lab`, to avoid the script's names.
UNRELATED = """\
import collections
import json
import math

import torch
from torch import nn

LAB_CONFIG = {
    "width": 24,
    "classes": 5,
    "batch": 6,
    "rate": 0.05,
}

def lab_schedule(step, total):
    warm = max(1, total // 4)
    if step < warm:
        return (step + 1) / warm
    return 0.5 * (1 + math.cos(math.pi * (step - warm) / total))

class LabMeter:
    def __init__(self):
        self.values = collections.defaultdict(list)
    def update(self, name, value):
        self.values[name].append(float(value))
    def mean(self, name):
        return sum(self.values[name]) / len(self.values[name])

lab_meter = LabMeter()

class LabBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = nn.functional.gelu(hidden)
        return x + self.down(hidden)

class LabNet(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.blocks = nn.ModuleList([LabBlock(width) for _ in range(3)])
        self.head = nn.Linear(width, classes)
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

def lab_batches(count):
    generator = torch.Generator().manual_seed(7)
    for _ in range(count):
        features = torch.randn(LAB_CONFIG["batch"], LAB_CONFIG["width"], generator=generator)
        yield features, features[:, : LAB_CONFIG["classes"]].argmax(1)

lab_net = LabNet(LAB_CONFIG["width"], LAB_CONFIG["classes"])
lab_optimizer = torch.optim.SGD(lab_net.parameters(), lr=LAB_CONFIG["rate"])
print("parameters:", sum(each.numel() for each in lab_net.parameters()))

for lab_step, (lab_x, lab_y) in enumerate(lab_batches(4)):
    for lab_group in lab_optimizer.param_groups:
        lab_group["lr"] = LAB_CONFIG["rate"] * lab_schedule(lab_step, 4)
    lab_loss = nn.functional.cross_entropy(lab_net(lab_x), lab_y)
    lab_optimizer.zero_grad()
    lab_loss.backward()
    lab_optimizer.step()
    lab_meter.update("loss", lab_loss.detach())

def lab_standardise(x):
    centred = x - x.mean(0)
    return centred / (centred.std(0) + 1e-3)

lab_fast = torch.compile(lab_standardise, backend="eager")
lab_probe = lab_fast(torch.arange(48.0).reshape(2, 24))

def lab_accuracy(net, batches):
    right = seen = 0
    with torch.no_grad():
        for features, labels in batches:
            right += int((net(features).argmax(1) == labels).sum())
            seen += len(labels)
    return right / seen

lab_net.eval()
lab_meter.update("accuracy", lab_accuracy(lab_net, lab_batches(2)))

def lab_tokenise(text, table):
    ids = []
    for word in text.lower().split():
        ids.append(table.setdefault(word.strip(".,"), len(table)))
    return ids

lab_table = {}
lab_ids = [lab_tokenise(line, lab_table) for line in ("A red kite.", "A blue kite, a red sky.")]
lab_longest = max(map(len, lab_ids))
lab_padded = torch.tensor([row + [0] * (lab_longest - len(row)) for row in lab_ids])

try:
    lab_state = {name: value.clone() for name, value in lab_net.state_dict().items()}
    lab_net.load_state_dict(lab_state)
except RuntimeError as lab_error:
    print("could not restore:", lab_error)

def lab_describe(net):
    rows = []
    for name, value in net.named_parameters():
        rows.append(f"{name}: {tuple(value.shape)}")
    return rows

lab_summary = {
    "loss": round(lab_meter.mean("loss"), 1),
    "tokens": lab_padded.numel(),
    "probe": list(lab_probe.shape),
    "layers": len(lab_describe(lab_net)),
}
assert lab_summary["tokens"] == 12
if lab_summary["loss"] > 100:
    raise SystemExit("diverged")
print(json.dumps(lab_summary, sort_keys=True))
"""
BLOCKS = UNRELATED.split("\n\n")


def bury(script: str, seed: int = 0) -> str:
    """Spread the script's statements, in their order, among 100 unrelated lines."""
    lines = script.splitlines()
    starts = [
        min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) - 1
        for node in ast.parse(script).body
    ]
    own = [
        "\n".join(lines[start:end]).strip() for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]
    turns = [iter(own)] * len(own) + [iter(BLOCKS)] * len(BLOCKS)
    random.Random(seed).shuffle(turns)
    return "\n\n".join(next(turn).strip() for turn in turns) + "\n"
