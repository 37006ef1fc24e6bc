import torch


def note_shifts(x, used, shifts):
    used.update(map(abs, shifts))
    return x.roll(shifts[0])


torch.compile(note_shifts, backend="aot_eager")(torch.arange(6.0), set(), [-2, 3])
